"""Every Python process under the stand-in runs this first. It turns values on when torch starts CUDA.

It imports no torch itself, so a program that avoids that import still does.
"""

import importlib.util
import sys


def turn_values_on():
    import standin_values

    standin_values.install()


class AfterTorchIsImported:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        # A program may look torch up without importing it, so the hook goes only once torch has loaded.
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)
        load = spec.loader.exec_module

        def load_and_hook(torch):
            sys.meta_path.remove(self)
            load(torch)
            torch.cuda._lazy_call(turn_values_on)

        spec.loader.exec_module = load_and_hook
        return spec


sys.meta_path.insert(0, AfterTorchIsImported())
