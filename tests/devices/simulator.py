"""A simulated CUDA or MPS device. Its tensors hold CPU values, and it notes what the real device would get wrong.

`install` changes torch for good, so only a process of its own may call it.
"""

import traceback
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import ClassVar
from unittest.mock import Mock

import torch
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves

import sigmaview

aten = torch.ops.aten
CPU = torch.device("cpu")
COPIES = {aten._to_copy, aten.copy_}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
CONVOLUTIONS = {aten.convolution, aten.convolution_backward}
VALUE_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

faults = []


def note(kind, detail):
    """Faults are collected, since the code under test may catch an exception."""
    ours = [frame for frame in traceback.extract_stack() if frame.filename.startswith(sigmaview.__path__[0])]
    fault = [kind, " < ".join([str(detail), *(f"{Path(frame.filename).name}:{frame.lineno}" for frame in ours[::-1])])]
    if fault not in faults:
        faults.append(fault)


class DeviceTensor(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = Tensor._make_wrapper_subclass(cls, held.shape, device=Simulator.device, **layout)
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return run(operator, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            note("numpy", "a device tensor was read as an array")
        return self.detach().cpu().numpy()

    def __repr__(self):
        return f"DeviceTensor({self.held})"


class Generator(torch.Generator):
    """A CPU generator that remembers the device that it was asked for."""

    on_device: ClassVar = {}  # by address, since the dispatcher hands over another Python object

    def __new__(cls, device=CPU):
        return super().__new__(cls)

    def __init__(self, device=CPU):
        if torch.device(device).type != "cpu":
            self.on_device[self._cdata] = self


class Graph:
    """Like a CUDA graph, it replays the recorded operations on the same memory, and runs none of the Python."""

    def __init__(self):
        self.operations, self.has_run = [], False

    @contextmanager
    def capture(self, **options):
        Simulator.graph = self
        try:
            yield
        finally:
            Simulator.graph = None

    def replay(self):
        # A real capture computes nothing. This one did, which stands for the first replay.
        with torch.no_grad():
            for operator, args, kwargs, outputs in self.operations if self.has_run else []:
                for old, new in zip(tree_leaves(outputs), tree_leaves(operator(*args, **kwargs)), strict=True):
                    if old is not new and old is not None:
                        old.copy_(new)
        self.has_run = True


class Simulator(TorchDispatchMode):
    """The mode sees what the subclass cannot: new tensors, and copies from the CPU."""

    device = graph = None

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return run(operator, args, kwargs or {})


def mapped(change, value):
    if isinstance(value, list | tuple):
        return type(value)(mapped(change, each) for each in value)
    return change(value) if isinstance(value, Tensor) else value


def run(operator, args, kwargs):
    tensors = []
    mapped(tensors.append, [args, list(kwargs.values())])
    wrappers = {id(each.held): each for each in tensors if isinstance(each, DeviceTensor)}
    target = kwargs.get("device")
    stays = bool(wrappers) if target is None else target.type == Simulator.device.type
    if (generator := kwargs.get("generator")) is not None and (generator._cdata in Generator.on_device) != stays:
        note("generator", operator)
    if not wrappers and not stays:
        return operator(*args, **kwargs)

    check(operator, args, tensors, stays)
    held_args, values = mapped(lambda each: getattr(each, "held", each), [args, list(kwargs.values())])
    held_kwargs = dict(zip(kwargs, values, strict=True)) | ({"device": CPU} if target else {})
    outputs = operator(*held_args, **held_kwargs)
    if Simulator.graph and not operator.is_view and torch.Tag.inplace_view not in operator.tags:
        Simulator.graph.operations.append((operator, held_args, held_kwargs, outputs))
    if operator.overloadpacket is aten.copy_:
        return args[0]
    if not stays:
        return outputs
    if Simulator.device.type == "mps":
        mapped(lambda each: each.dtype == torch.float64 and note("float64", operator), outputs)
    if torch.Tag.inplace_view in operator.tags:
        return return_and_correct_aliasing(operator, args, kwargs, DeviceTensor(outputs))
    written = wrappers if operator._schema.is_mutable else {}
    return mapped(lambda each: written[id(each)] if id(each) in written else DeviceTensor(each), outputs)


def check(operator, args, tensors, stays):
    """Apply the real device's rules to an operation that touches it."""
    name, on_cpu = operator.overloadpacket, [each for each in tensors if not isinstance(each, DeviceTensor)]
    # Copies may cross devices, and so may indices and scalars that are only read.
    writes_cpu = operator._schema.is_mutable and on_cpu and on_cpu[0] is tensors[0]
    indices = args[1] if name in INDEXING and isinstance(args[0], DeviceTensor) else []
    misplaced = [each for each in on_cpu if each.ndim and not any(each is index for index in indices)]
    if name not in COPIES and (misplaced or writes_cpu):
        note("mixed devices", operator)

    if Simulator.graph:
        if name in INDEXING:
            waits = any(each is not None and (each.dtype == torch.bool or each.is_cpu) for each in indices)
        else:
            waits = VALUE_DEPENDENT & set(operator.tags) or (name in COPIES and (on_cpu or not stays))
        if waits:
            note("sync in capture", operator)

    if Simulator.device.type == "cuda":
        is_float32 = name in CONVOLUTIONS and args[0].dtype == torch.float32
        if is_float32 and torch.backends.cudnn.conv.fp32_precision == "tf32":
            note("tf32", operator)
    elif name is aten.native_batch_norm_backward and not args[1].is_contiguous():
        note("batch norm layout", operator)
    elif name is aten._adaptive_avg_pool2d:
        sides = zip(args[0].shape[-2:], args[1], strict=True)
        if any(max(pair) % min(pair) for pair in sides):
            note("adaptive pooling", operator)


def install(kind):
    """Make `kind`, "cuda" or "mps", name the simulated device in this process."""
    # torch refuses the names of its own backends, but only in lower case, and it reports them in lower case.
    torch.utils.rename_privateuse1_backend(kind.upper())
    torch._C._acc.register_python_privateuseone_hook(backend_registration._DummyPrivateUse1Hook())
    torch._C._acc.register_python_privateuseone_device_guard(backend_registration._DummyDeviceGuard())
    torch._C._set_only_lift_cpu_tensors(True)  # so that torch.tensor(..., device=) is a copy that the mode sees
    torch.__future__.set_swap_module_params_on_conversion(True)  # a parameter's `.data` cannot change its class
    torch.autograd.set_multithreading_enabled(False)
    torch.Generator, Tensor.pin_memory = Generator, Tensor.clone
    getattr(torch.backends, kind).is_built = lambda: True
    vars(getattr(torch, kind)).update(
        _lazy_init=lambda: None,
        manual_seed_all=lambda seed: None,
        current_device=lambda: 0,
        device_count=lambda: 1,
        get_device_name=lambda device: "simulated",
        get_amp_supported_dtype=lambda: [torch.bfloat16],
        is_bf16_supported=lambda including_emulation=True: False,
        mem_get_info=lambda device: (2**30, 2**30),
        device=nullcontext,
        stream=nullcontext,
        Stream=Mock,
        current_stream=Mock,
        CUDAGraph=Graph,
        graph=Graph.capture,
    )
    Simulator.device = torch.device(kind, 0)
    Simulator().__enter__()
