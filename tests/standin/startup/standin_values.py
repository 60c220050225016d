"""Real values on the stand-in's devices, whose kernels do nothing.

Each CUDA operation runs twice: torch's own host code allocates the results and launches, and then the CPU's
kernel computes on the same bytes. A captured graph keeps raw addresses and no tensors, as CUDA's does, so a
replay sees whatever lies at those addresses by then.
"""

import ctypes
import os
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
driver = ctypes.CDLL("libcuda.so.1")

COMPUTE_NOTHING = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "set_", "resize_"),
    *("record_stream", "is_pinned", "_pin_memory", "lift_fresh", "_unsafe_view"),
    "_has_compatible_shallow_copy_type",
}
SIZED_BY_VALUES = {"nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "bincount"}
NEED_CUSOLVER = {"linalg_qr", "_linalg_svd"}
PRODUCTS = {"convolution", "convolution_backward", "bmm", "mm", "addmm", "baddbmm"}


def on_host(value):
    """The CPU's counterpart of an argument. A tensor's shares its memory, and does not keep it alive."""
    if not is_cuda(value):
        return value
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.Generator):
        # Each draw moves the offset on, but a capture may not read it.
        offset = 0 if torch.cuda.is_current_stream_capturing() else value.get_offset()
        return torch.Generator().manual_seed(hash((value.initial_seed(), offset)) % 2**32)
    if value.numel() == 0:
        return torch.empty(value.shape, dtype=value.dtype)
    storage = value.untyped_storage()
    size = storage.nbytes() - storage.nbytes() % value.itemsize
    memory = (ctypes.c_char * size).from_address(storage.data_ptr())
    flat = torch.frombuffer(memory, dtype=value.dtype)
    return flat.as_strided(value.shape, value.stride(), value.storage_offset())


def is_cuda(value):
    if isinstance(value, torch.Tensor | torch.Generator):
        return value.device.type == "cuda"
    return isinstance(value, torch.device) and value.type == "cuda"


def widened(value):
    is_bf16 = isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16
    return value.float() if is_bf16 else value


def compute(function, args, kwargs):
    """An operation's result by the CPU's kernels."""
    name = function.overloadpacket.__name__
    if name in PRODUCTS:
        # Tensor cores sum in fp32, and this needs no bf16 of the CPU.
        result = function(*tree_map(widened, args), **{key: kwargs[key] for key in kwargs.keys() - {"out"}})
        return kwargs["out"].copy_(result) if "out" in kwargs else result
    if name == "cudnn_batch_norm":
        return aten.native_batch_norm(*args)
    if name == "cudnn_batch_norm_backward":
        inputs, gradient, weight, *statistics, epsilon, _reserve = args
        return aten.native_batch_norm_backward(
            gradient, inputs, weight, *statistics, True, epsilon, [True] * 3
        )
    if name in ("_softmax", "_log_softmax"):
        inputs, dimension, half_to_float = args
        return function(inputs.float() if half_to_float else inputs, dimension, False, **kwargs)
    return function(*args, **kwargs)


class Draws:
    """The random numbers of the device's default generator. They follow its state, but are not Philox's.

    Each draw is seeded by how many came before it. Torch keeps only an offset, so the count is kept for each.
    """

    def __init__(self):
        self._counts = {}
        self._seed = 0
        self._count = 0

    @contextmanager
    def following_the_generator(self):
        """Around an eager operation, or a whole replay: either moves the offset."""
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        self._seed = generator.initial_seed()
        self._count = self._counts.get((self._seed, generator.get_offset()), 0)
        yield
        if generator.get_offset():
            self._counts[self._seed, generator.get_offset()] = self._count

    def compute(self, function, args, kwargs):
        self._count += 1
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(hash((self._seed, self._count)) % 2**32)
            return compute(function, args, kwargs)


draws = Draws()


@dataclass
class Operation:
    """One operation on the host's views of its arguments, and of the results that it allocated."""

    function: object
    args: tuple
    kwargs: dict
    results: list

    def run(self):
        kernel = draws.compute if is_random(self.function, self.kwargs) else compute
        values = kernel(self.function, self.args, self.kwargs)
        # cuDNN's operations have further results, such as scratch memory.
        for result, value in zip(self.results, tree_leaves(values), strict=False):
            if result is not None and value is not None and result.shape == value.shape:
                result.copy_(value)
        return values


def is_random(function, kwargs):
    return torch.Tag.nondeterministic_seeded in function.tags and not kwargs.get("generator")


class Values(TorchDispatchMode):
    """Gives each CUDA operation its values at once, or within a capture, at each replay."""

    def __init__(self):
        super().__init__()
        self.captured = None
        """The operations of the capture that is under way."""

    @classmethod
    def _should_skip_dynamo(cls):
        # Skipping it means importing it, which takes each process a second or two.
        return False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = function.overloadpacket.__name__
        arguments = tree_leaves((args, kwargs))
        computes = function.namespace == "aten" and name not in COMPUTE_NOTHING
        if not computes or torch.Tag.inplace_view in function.tags or not any(map(is_cuda, arguments)):
            return function(*args, **kwargs)
        if function.is_view:
            # Some views, such as `reshape`, copy when they must.
            with self:
                result = function.decompose(*args, **kwargs)
            return function(*args, **kwargs) if result is NotImplemented else result
        by_mask = name == "index" and any(getattr(index, "dtype", None) == torch.bool for index in args[1])
        if by_mask or name in SIZED_BY_VALUES:
            torch.cuda.current_stream().synchronize()
            return self._on_host_alone(function, args, kwargs)
        if name in NEED_CUSOLVER:
            return self._on_host_alone(function, args, kwargs)
        if is_random(function, kwargs) and self.captured is None:
            with draws.following_the_generator():
                return self._launch(function, args, kwargs, arguments)
        return self._launch(function, args, kwargs, arguments)

    def _on_host_alone(self, function, args, kwargs):
        values = compute(function, *tree_map(on_host, (args, kwargs)))
        return tree_map(lambda tensor: tensor.contiguous().cuda(), values)

    def _launch(self, function, args, kwargs, arguments):
        driver.standin_move_data(False)
        try:
            result = function(*args, **kwargs)
        finally:
            driver.standin_move_data(True)
        allocated = [on_host(value) if is_new(value, arguments) else None for value in tree_leaves(result)]
        operation = Operation(function, *tree_map(on_host, (args, kwargs)), allocated)
        if self.captured is not None:
            self.captured.append(operation)
            return result
        values = operation.run()
        return values if isinstance(values, bool | int | float) else result


def is_new(value, arguments):
    return isinstance(value, torch.Tensor) and not any(value is argument for argument in arguments)


def install():
    """Turn values on in this process, for good."""
    values = Values()
    graph_type = torch.cuda.CUDAGraph
    begin = graph_type.capture_begin
    end = graph_type.capture_end
    launch = graph_type.replay

    def capture_begin(graph, *args, **kwargs):
        begin(graph, *args, **kwargs)
        graph.operations = values.captured = []

    def capture_end(graph):
        values.captured = None
        end(graph)

    def replay(graph):
        operations = graph.operations
        if os.environ.get("STANDIN_FAULT") == "replay":
            operations = operations[:-1]
        with draws.following_the_generator():
            launch(graph)
            with _disable_current_modes(), torch.no_grad():
                for operation in operations:
                    operation.run()

    graph_type.capture_begin = capture_begin
    graph_type.capture_end = capture_end
    graph_type.replay = replay
    # Beneath any mode that the program has open, since closing that pops the topmost.
    with _disable_current_modes():
        values.__enter__()
