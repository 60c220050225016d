"""What a column's heading says about it, where its cells look like any other numbers."""

import re

_PERSON = "patient|pat|subject|participant|person|customer|user|employee|student"
_THING = "case|record|row|serial|sample|account|order|invoice|admission|visit|encounter"
_NUMBER = "id|no|nr|num|number|#"
_PERSON_ID = re.compile(rf"mrn|({_PERSON}) ?({_NUMBER})")
_OTHER_ID = re.compile(
    rf"idx|index|unnamed \d+|index level \d+|(.* )?(id|uuid)|id .*|({_THING}) ?({_NUMBER})"
)
# A sum for the year to date is a quantity.
_DATE = re.compile(r"(.* )?(?<!to )(date|datetime|timestamp|dob)( .*)?|(admit|birth|disch|start|end)date")


def names_people(heading: str) -> bool:
    """As `patient_id` and `Subject No.` do."""
    return bool(_PERSON_ID.fullmatch(_words(heading)))


def names_ids(heading: str) -> bool:
    return names_people(heading) or bool(_OTHER_ID.fullmatch(_words(heading)))


def names_dates(heading: str) -> bool:
    return bool(_DATE.fullmatch(_words(heading)))


def _words(heading: str) -> str:
    """In lower case with single spaces, so that `PatientID` and `patient_id` are alike."""
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading)
    return " ".join(re.findall(r"[^\W_]+|#", parted.lower()))
