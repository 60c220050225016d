"""The report's sections, which are kept as JSON so that parts run at different times make one page."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

_STAND_IN = (
    "**Made under the stand-in driver, on a CPU. Nothing here ran on a GPU, and its times mean nothing.**"
)
_REHEARSAL = "**A rehearsal: the workloads are cut to almost nothing, and the times mean nothing.**"


@dataclass(frozen=True)
class Setting:
    """Where and how a part was run."""

    description: str
    stand_in: bool
    rehearsal: bool


@dataclass(frozen=True)
class Section:
    setting: Setting
    outcome: str
    text: str


class Report:
    def __init__(self, folder: Path, titles: dict[str, str]) -> None:
        """`titles` has every part's, in the order of the page."""
        self.path = folder / "report.md"
        self._store = folder / "sections.json"
        self._titles = titles
        self._sections: dict[str, Section] = {}
        stored = json.loads(self._store.read_text()) if self._store.exists() else {}
        for name, section in stored.items():
            self._sections[name] = Section(Setting(**section["setting"]), section["outcome"], section["text"])

    def put(self, name: str, section: Section) -> None:
        self._sections[name] = section
        self._store.write_text(json.dumps({name: asdict(each) for name, each in self._sections.items()}))
        self.path.write_text(self._render(), encoding="utf-8")

    def _render(self) -> str:
        settings = list(dict.fromkeys(section.setting for section in self._sections.values()))
        blocks = ["# fedsim's GPU report"]
        if any(setting.stand_in for setting in settings):
            blocks.append(_STAND_IN)
        if any(setting.rehearsal for setting in settings):
            blocks.append(_REHEARSAL)
        if len(settings) == 1:
            blocks.append(settings[0].description)
        absent = [name for name in self._titles if name not in self._sections]
        if absent:
            blocks.append(f"Not run: {', '.join(absent)}.")
        for name, title in self._titles.items():
            if name in self._sections:
                section = self._sections[name]
                blocks.append(f"## {title}: {section.outcome}")
                if len(settings) > 1:
                    blocks.append(section.setting.description)
                blocks.append(section.text.strip("\n"))
        return "\n\n".join(filter(None, blocks)) + "\n"
