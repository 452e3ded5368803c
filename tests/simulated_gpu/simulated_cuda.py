"""Pretend CUDA devices for a CPU build of torch. The values are real; only their place is made up.

Each storage carries its place: a GPU's number, or None for the host. A dispatch mode hands that on through
every operation, backward too, and refuses what CUDA refuses. A function mode answers `.device`, `.to` and
the like from it. Tensors stay plain, and `device.type == "cuda"`, so the code under test needs no edit.

A non_blocking copy to the host is in flight until its stream is synchronized. One to a GPU is in flight for
each other stream until that has waited for it. To touch either sooner raises.

It lacks events, NCCL, autocast, torch.compile and memory use. An optimizer over several devices needs
`foreach=False`, since torch's C++ sorts its tensors by their real one.
"""

import contextlib
import threading

import torch
import torch._dynamo  # It must be loaded before the modes are entered.
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GPUS = 2
aten = torch.ops.aten
COPIES = (aten.copy_.default, aten._foreach_copy_.default)
INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default)
READ_NOTHING = (aten._has_compatible_shallow_copy_type.default, aten.set_.source_Storage_storage_offset)


class ThisThread(threading.local):
    def __init__(self):
        self.streams = {}  # by GPU, where it is not the default one
        self.graph = None  # that it captures
        self.is_in_function = False
        self.implied_place = None  # for a factory that C++ calls, as in a backward formula


this_thread = ThisThread()


# Places.


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def place_of(tensor):
    return getattr(storage_of(tensor), "place", None)


def put(tensor, place):
    storage_of(tensor).place = place
    return tensor


def as_device(device):
    return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)


def place_named(device):
    device = as_device(device)
    return (device.index or 0) if device.type == "cuda" else None


def device_of(tensor):
    return tensor.device if place_of(tensor) is None else as_device(place_of(tensor))


def tensors_in(*things):
    return [leaf for leaf in tree_leaves(things) if isinstance(leaf, Tensor)]


# Streams.


class Stream:
    def __init__(self, device=0):
        self.place = place_named(device)
        self.issued = self.done = 0  # copies
        self.waited_for = {}  # how many of each other stream's

    def is_capturing(self):
        return this_thread.graph is not None

    def wait_stream(self, other):
        self.waited_for[other] = other.issued

    def synchronize(self):
        self.done = self.issued

    def launch(self, target):
        self.issued += 1
        storage = storage_of(target)
        storage.flights = getattr(storage, "flights", {}) | {self: self.issued}


DEFAULT_STREAMS = [Stream(number) for number in range(GPUS)]


def current_stream(device=None):
    place = place_named(device or 0)
    return this_thread.streams.get(place, DEFAULT_STREAMS[place])


@contextlib.contextmanager
def on_stream(stream):
    before = this_thread.streams
    this_thread.streams = before | {stream.place: stream}
    try:
        yield
    finally:
        this_thread.streams = before


def check_arrived(tensor):
    for stream, number in getattr(storage_of(tensor), "flights", {}).items():
        if number <= stream.done:
            continue
        if place_of(tensor) is None:
            raise RuntimeError("A non_blocking copy to the host is read before its stream was synchronized.")
        reader = current_stream(place_of(tensor))
        if reader is not stream and reader.waited_for.get(stream, 0) < number:
            raise RuntimeError("A copy on a side stream is used by a stream that did not wait for it.")


# Graphs.


class CUDAGraph:
    """A capture changes no tensor. A replay runs the operations again, on the same memory."""

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self.operations, this_thread.graph = [], self

    def capture_end(self):
        this_thread.graph = None

    def capture(self, operation, args, kwargs):
        if operation is aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        if operation._schema.is_mutable:
            self.operations.append((operation, args, kwargs, []))
            return args[0] if operation._schema.returns else None
        result = operation(*args, **kwargs)
        self.operations.append((operation, args, kwargs, tensors_in(result)))
        return result

    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, outputs in self.operations:
            for output, value in zip(outputs, tensors_in(operation(*args, **kwargs)), strict=False):
                output.copy_(value)


@contextlib.contextmanager
def capturing(graph):
    graph.capture_begin()
    yield
    graph.capture_end()


# Operations.


class Kernels(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation.is_view or operation in READ_NOTHING:
            return operation(*args, **kwargs)
        operands = tensors_in(args, kwargs)
        for tensor in operands:
            check_arrived(tensor)
        place = common_place(operation, operands) if operands else this_thread.implied_place
        if this_thread.graph and place is not None:
            result = this_thread.graph.capture(operation, args, kwargs)
        else:
            result = operation(*args, **kwargs)
        if place is None:
            return result
        if this_thread.is_in_function:
            this_thread.implied_place = place
        if not operation._schema.is_mutable:
            for tensor in tensors_in(result):
                put(tensor, place)
        return result


def common_place(operation, operands):
    """CUDA takes a host scalar as an operand, host indices, and a copy in either direction."""
    judged = operands[:1] if operation in COPIES + INDEXING else operands
    places = {place_of(tensor) for tensor in judged if tensor.ndim or place_of(tensor) is not None}
    if operation._schema.is_mutable and operation not in COPIES:
        places.add(place_of(judged[0]))
    if len(places) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got {places}.")
    return places.pop() if places else None


class Move(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, place):
        context.source = place_of(tensor)
        return put(tensor.clone(), place)

    @staticmethod
    def backward(context, gradient):
        return put(gradient.clone(), context.source), None


def move(tensor, place, dtype=None, non_blocking=False, copy=False, **options):
    source, dtype = place_of(tensor), dtype or tensor.dtype
    if source == place:
        return tensor.to(dtype, copy=copy, **options)
    moved = Move.apply(tensor, place).to(dtype, **options)
    if non_blocking:
        current_stream(source if place is None else place).launch(moved)
    return moved


def parse_to(*args, **options):
    """torch asks the real accelerator what a bare number means."""
    if args and isinstance(args[0], int):
        args = (as_device(args[0]), *args[1:])
    return torch._C._nn._parse_to(*args, **options)


def to(tensor, *args, copy=False, **options):
    if args and isinstance(args[0], Tensor):
        return move(tensor, place_of(args[0]), args[0].dtype, copy=copy)
    device, dtype, non_blocking, memory_format = parse_to(*args, **options)
    if device is not None and device.type == "meta":
        return tensor.to(device, dtype)
    place = place_of(tensor) if device is None else place_named(device)
    formats = {"memory_format": memory_format} if memory_format else {}
    return move(tensor, place, dtype, non_blocking, copy, **formats)


def cuda(tensor, device=None, non_blocking=False):
    return move(tensor, place_named(device or 0), non_blocking=non_blocking)


def deepcopy(tensor, memo):
    return put(tensor.__deepcopy__(memo), place_of(tensor))


def copy_(target, source, non_blocking=False):
    target.copy_(source)
    if non_blocking and isinstance(source, Tensor) and place_of(target) != place_of(source):
        if place_of(target) is not None:
            current_stream(place_of(target)).launch(target)
        elif is_pinned(target):
            current_stream(place_of(source)).launch(target)
    return target


def reading(method, *, needs_host=False):
    def read(tensor, *args, **options):
        if needs_host and place_of(tensor) is not None and not options.get("force"):
            raise TypeError("can't convert a cuda tensor to numpy. Use Tensor.cpu() first.")
        check_arrived(tensor)
        return method(tensor, *args, **options)

    return read


def record_stream(tensor, stream):
    if place_of(tensor) is None:
        raise NotImplementedError("Could not run 'aten::record_stream' on the 'CPU' backend.")


def is_pinned(tensor):
    return getattr(storage_of(tensor), "is_pinned_here", False)


def pin_memory(tensor):
    if place_of(tensor) is not None:
        raise RuntimeError("only dense CPU tensors can be pinned")
    pinned = tensor.clone()
    storage_of(pinned).is_pinned_here = True
    return pinned


def setitem(target, key, value):
    if isinstance(value, Tensor) and all(isinstance(index, int | slice) for index in tree_leaves(key)):
        return target.__setitem__(key, value)  # a copy, which may cross devices
    return call_in_place(Tensor.__setitem__, (target, key, value), {})


def call_in_place(function, args, options):
    """What it makes from nothing lies where its arguments do."""
    places = [place for place in map(place_of, tensors_in(args, options)) if place is not None]
    before = this_thread.is_in_function, this_thread.implied_place
    this_thread.is_in_function, this_thread.implied_place = True, places[0] if places else None
    try:
        return function(*args, **options)
    finally:
        this_thread.is_in_function, this_thread.implied_place = before


def call_on(device, function, args, options):
    result, place = function(*args, **options | {"device": "cpu"}), place_named(device)
    if not isinstance(result, Tensor) or place_of(result) == place:
        return result
    is_an_argument = any(result is argument for argument in args)
    return move(result, place) if is_an_argument else put(result, place)


REPLACED = {
    Tensor.device.__get__: device_of,
    Tensor.is_cuda.__get__: lambda tensor: place_of(tensor) is not None,
    Tensor.is_cpu.__get__: lambda tensor: tensor.is_cpu and place_of(tensor) is None,
    torch._C._nn._parse_to: parse_to,
    Tensor.to: to,
    Tensor.cpu: lambda tensor, **_: move(tensor, None),
    Tensor.cuda: cuda,
    Tensor.copy_: copy_,
    Tensor.__deepcopy__: deepcopy,
    Tensor.__setitem__: setitem,
    Tensor.numpy: reading(Tensor.numpy, needs_host=True),
    Tensor.__array__: reading(Tensor.__array__, needs_host=True),
    Tensor.data_ptr: reading(Tensor.data_ptr),
    Tensor.tolist: reading(Tensor.tolist),
    Tensor.pin_memory: pin_memory,
    Tensor.is_pinned: is_pinned,
}


class Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        options = dict(kwargs or {})
        if function in REPLACED:
            return REPLACED[function](*args, **options)
        pins, device = options.pop("pin_memory", False), options.get("device")
        if device is None or as_device(device).type == "meta":
            result = call_in_place(function, args, options)
        else:
            result = call_on(device, function, args, options)
        if pins:
            storage_of(result).is_pinned_here = True
        return result


@contextlib.contextmanager
def implying(place):
    before, this_thread.implied_place = this_thread.implied_place, place
    try:
        yield
    finally:
        this_thread.implied_place = before


def place_buckets():
    """DDP's C++ would make them on the weights' real device."""
    kind = torch.distributed.Reducer
    init, rebuild = kind.__init__, kind._rebuild_buckets
    places = {}

    def init_in_place(reducer, weights, *args, **options):
        places[id(reducer)] = place_of(weights[0])
        with implying(places[id(reducer)]):
            init(reducer, weights, *args, **options)

    def rebuild_in_place(reducer):
        with implying(places[id(reducer)]):
            return rebuild(reducer)

    kind.__init__, kind._rebuild_buckets = init_in_place, rebuild_in_place


def install():
    """For this thread, and all that start later."""
    answers = {
        "is_available": True,
        "is_initialized": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": GPUS,
        "current_device": 0,
        "get_device_capability": (8, 9),
        "get_device_name": "Simulated GPU",
        "max_memory_reserved": 1 << 20,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
    } | dict.fromkeys(
        ("set_device", "set_rng_state", "reset_peak_memory_stats", "empty_cache", "manual_seed_all")
    )
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.Stream, torch.cuda.stream, torch.cuda.current_stream = Stream, on_stream, current_stream
    torch.cuda.CUDAGraph, torch.cuda.graph = CUDAGraph, capturing
    torch.cuda.synchronize = lambda device=None: current_stream(device).synchronize()
    Tensor.record_stream = record_stream  # Its argument is parsed before any mode is asked.

    place_buckets()
    torch.accelerator.current_stream = current_stream
    torch.accelerator.is_available = lambda: True
    torch.accelerator.device_count = lambda: GPUS
    torch.accelerator.current_accelerator = lambda check_available=False: torch.device("cuda")
    torch.accelerator.set_device_index = lambda index: None
    torch.accelerator.current_device_index = lambda: 0

    start_thread = threading.Thread._bootstrap_inner

    def start_thread_in_modes(thread):
        # A thread that ends in a mode needs the GIL once more, which aborts a Python that is exiting.
        with Kernels(), Functions():
            start_thread(thread)

    threading.Thread._bootstrap_inner = start_thread_in_modes
    Kernels().__enter__()
    Functions().__enter__()
