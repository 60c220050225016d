"""Remembering which start-up checks a model has passed, so that the next such run skips them."""

from collections.abc import Callable
from dataclasses import asdict

from fedsim.engine.facts import ModelFacts
from fedsim.experiment.experiment import Experiment
from fedsim.identity.syntax import digest
from fedsim.startup.build import Problem
from fedsim.startup.choice import cache, keys


class Verdicts:
    """Runs every check that it is asked about."""

    def why_not(self, question: object, check: Callable[[], str | None]) -> str | None:
        """What `check` returns: None for a pass. The text of `question` tells it from all other checks."""
        return check()

    def model_facts(self, find: Callable[[], ModelFacts]) -> ModelFacts:
        return find()


class CachedVerdicts(Verdicts):
    """For one model on one device. Only passes are kept: a failure may be the moment's, such as of memory."""

    def __init__(self, experiment: Experiment, problem: Problem) -> None:
        self._subject = digest(keys.for_checks(experiment, problem))

    def why_not(self, question: object, check: Callable[[], str | None]) -> str | None:
        key = f"check-{digest([self._subject, question])}"
        if cache.read(key):
            return None
        reason = check()
        if reason is None:
            cache.write(key, True)
        return reason

    def model_facts(self, find: Callable[[], ModelFacts]) -> ModelFacts:
        key = f"facts-{self._subject}"
        stored = cache.read(key)
        if stored:
            return ModelFacts(**stored | {"unused": [slice(*span) for span in stored["unused"]]})
        facts = find()
        cache.write(key, asdict(facts) | {"unused": [[span.start, span.stop] for span in facts.unused]})
        return facts
