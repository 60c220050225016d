"""`fedsim run`."""

from fedsim import api
from fedsim.cli import flags
from fedsim.cli.parser import read_flags, wants_help
from fedsim.orders.named import with_order
from fedsim.settings import algorithms, tasks
from fedsim.settings.run import DEFAULT_ALGORITHM, GROUPS
from fedsim.util import usercode
from fedsim.util.fields import convert
from fedsim.util.terminal import complain

_STATUS = {"done": 0, "diverged": 1, "failed": 1, "interrupted": 130}
_USAGE = """usage: fedsim run [FLAGS]        (or: python run_sim.py [FLAGS])

  --algo NAME              A name from `fedsim list`, file.py:Class or package.module:Class (localsgd).
  --config FILE            A TOML file with these keys, a run's folder, or a shipped config; flags win.
  --resume DIR             Go on with a run.
  --allow-changed-code     With --resume: go on although your own code, such as the model's, was edited."""
_SHORT = """The Overlap-Local-SGD authors' spellings work too: --size, --cp, --bs, --epoch, --NIID,
--all_reduce, --warmup True, --model res, -p and --save."""


def main(argv: list[str]) -> int:
    given = read_flags(argv)
    if wants_help(argv):
        print(_help(str(given.get("algo", DEFAULT_ALGORITHM)), given.get("order"), given.get("task")))
        return 0
    outcome = api.start(given)
    if outcome.message:
        complain(outcome.message)
    return _STATUS[outcome.status]


def _help(spec: str, order: str | None, task: str | None) -> str:
    name, algorithm = algorithms.find(spec)
    algorithm = with_order(algorithm, convert("order", str, order))
    defaults = algorithms.merged_defaults(algorithm)
    own = flags.describe(algorithm) or "  It has none."
    sections = [f"{group.__doc__}:\n{flags.describe(group, defaults)}" for group in GROUPS.values()]
    if tasks.is_users(task):
        sections.insert(0, f"Flags of {task}:\n{flags.describe(tasks.find(task)[1])}")
    heading = f"Flags of {usercode.describe(name)} (--algo NAME --help shows another's):"
    return "\n\n".join([_USAGE, f"{heading}\n{own}", *sections, _SHORT])
