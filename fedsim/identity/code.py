"""The user's code in a run: its algorithm, its model and its data function."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedsim.errors import require
from fedsim.identity import contents, syntax
from fedsim.identity.files import Files
from fedsim.identity.objects import Objects, home_of
from fedsim.models import hub
from fedsim.util import pinning, usercode
from fedsim.util.names import normalise_name


@dataclass(frozen=True)
class Code:
    """The user's code at one moment. A process that unpickles it runs the files as they were then."""

    digests: dict[str, str] = field(default_factory=dict)
    """Under each setting that names code or a file of the user's, such as `algo`. Data has its own."""
    texts: dict[Path, bytes] = field(default_factory=dict, repr=False)
    """The files that the digests were taken from."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        pinning.pin(self.texts)


def read_code(specs: Mapping[str, Any]) -> Code:
    """Each of `specs` is an object, the place of one, or a name or path that holds no code."""
    # Python remembers what folders hold, and a file may have been written just now.
    importlib.invalidate_caches()
    code = Code()
    for key, spec in specs.items():
        pretrained = hub.local_files(spec) if key == "model" else []
        if pretrained:
            code.digests[key] = syntax.digest([contents.of_file(file) for file in pretrained])
        if not usercode.is_reference(spec):
            continue
        with usercode.user_errors(f"cannot read the code of {usercode.describe(spec)}"):
            if isinstance(spec, str):
                files, root = _trace_place(spec)
            else:
                # A data function's variables show in its samples, and calling it may fill a cache among them.
                files, root = _trace_object(spec, variables=key != "dataset")
        outlines = files.outlines()
        if outlines or not (isinstance(spec, str) or home_of(spec)):
            code.digests[key] = syntax.digest([root, outlines])
        code.texts.update(files.texts)
    return code


def _trace_object(value: Any, variables: bool) -> tuple[Files, str]:
    """The files that an object needs, and a text that stands for the rest of it."""
    files = Files()
    digest = Objects(files, variables).digest(value)
    # What is imported by name has the digest of its place, by which config.toml names it.
    return files, normalise_name(value.__qualname__) if home_of(value) else digest


def _trace_place(spec: str) -> tuple[Files, str]:
    """The files that `file.py:name` or `module:name` needs, and its name."""
    source, _, typed = spec.rpartition(":")
    require(source, f"name what to use from that file, as in {spec}:name")
    files = _files_for(source, [typed])
    if any(b"sys.path" in text for text in files.texts.values()):
        # Only running such code shows where its imports are.
        usercode.load(spec)
    bound = {syntax.bound_name(each) for path in files.texts for each in files.statements(path)}
    names = [typed]
    if typed not in bound:
        # As in `usercode.load`, a name may be typed in another case.
        names = [name for name in bound if name and normalise_name(name) == normalise_name(typed)]
    return _files_for(source, names or [syntax.EVERYTHING]), normalise_name(typed)


def _files_for(source: str, names: list[str]) -> Files:
    if not usercode.is_file(source):
        files = Files()
        files.add_module(source, names)
        return files
    path = Path(source).expanduser().resolve()
    files = Files(beside=path.parent)
    files.add_file(path, names)
    return files
