"""The state of one run of a program, and the choices that its instructions make."""

import random
from dataclasses import dataclass

import torch

from tests.support import is_on_gpu

FLOATS = (torch.float32, torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float16)
NARROW = (torch.bfloat16, torch.float16)
REALS = (torch.float32, *NARROW)
DTYPES = (
    *FLOATS,
    *FLOATS,
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
    torch.bool,
)


@dataclass(frozen=True)
class Bindings:
    """All that may change without changing the program: sizes, data, scalars and offsets."""

    sizes: tuple[int, ...]
    seed: int


class Machine:
    """Results in `exact` must equal eager's in every bit that matters, so only operators that
    round correctly may make them. Those in `close` come from sums and elementary functions."""

    most_elements = 200_000

    def __init__(self, device, bindings):
        self.device = device
        self.sizes = bindings.sizes
        self.binding = random.Random(bindings.seed)
        self.generator = torch.Generator().manual_seed(bindings.seed)
        self.structure = random.Random()
        self.exact = []
        self.close = []
        # Results of each kind that no later instruction takes.
        self.read = []
        self.checked = []
        self.arrays = []

    def choose(self, *options):
        return options[int(self.structure.random() * len(options))]

    def recent(self, pool):
        return pool[-1 - int(self.structure.random() ** 2.5 * len(pool))]

    def upload(self, data):
        return data.to(self.device)

    def download(self, tensor):
        return tensor.to("cpu", copy=True)

    def array_of(self, tensor):
        """A CPU tensor over NumPy's view of it. The host cannot share a GPU's memory."""
        return tensor if not tensor.is_cpu and is_on_gpu() else torch.from_numpy(tensor.numpy())

    def new(self, shape=None, dtype=None):
        if shape is None:
            shape = [
                self.choose(*self.sizes, *self.sizes, 1)
                for _ in range(self.choose(0, 1, 1, 2, 2, 2, 2, 3, 3, 3))
            ]
            while torch.Size(shape).numel() > self.most_elements:
                shape.pop()
        dtype = dtype or self.choose(*DTYPES)
        data = torch.randint(-12, 13, tuple(shape), generator=self.generator)
        data = data / 4 if dtype.is_floating_point else data > 0 if dtype == torch.bool else data
        return self.upload(data.to(dtype))

    def size(self, most, least=1):
        return least + self.choose(*self.sizes) % (most - least + 1)

    def numbers(self, shape, least, most, dtype=torch.float32):
        """Whole numbers."""
        data = torch.randint(least, most + 1, shape, generator=self.generator, dtype=torch.float32)
        return self.upload(data.to(dtype))

    def any(self):
        if not self.exact:
            self.exact.append(self.new())
        return self.recent(self.exact)

    def beside(self, tensor, dtype=None):
        """A tensor that broadcasts to this one: one that exists if possible."""

        def fits(other):
            pairs = zip(reversed(other.shape), reversed(tensor.shape), strict=False)
            return other.dim() <= tensor.dim() and all(mine in (1, its) for mine, its in pairs)

        found = [x for x in self.exact if fits(x) and dtype in (None, x.dtype)]
        if found and self.choose(True, True, False):
            return self.recent(found)
        shape = [self.choose(size, size, size, 1) for size in tensor.shape]
        return self.new(shape[self.choose(0, 0, 1) :], dtype or self.choose(tensor.dtype, None))

    def dim(self, tensor):
        return self.choose(*range(-max(tensor.dim(), 1), max(tensor.dim(), 1)))

    def dims(self, tensor):
        return [dim for dim in range(tensor.dim()) if self.choose(True, False)]

    def scalar_choices(self):
        """Powers of two, so that a product is exact whether or not it is rounded before a sum."""
        return self.choose((0, 1, 2, 4), (0.0, 1.0, -1.0, 0.5, 2.0, -0.25))

    def scalar(self):
        return self.binding.choice(self.scalar_choices())

    def below(self, limit):
        return self.binding.randrange(max(limit, 1))

    def indices(self, shape, limit):
        return self.upload(torch.randint(max(limit, 1), tuple(shape), generator=self.generator))

    def small(self, tensor):
        """Whole numbers whose sum is exact in any order."""
        if not tensor.is_floating_point():
            return tensor
        wide = tensor if tensor.dtype == torch.float64 else tensor.float()
        return torch.where(wide.abs() < 8, wide, 1).round()

    def smooth(self):
        """An input for an operator that does not round correctly."""
        if self.close and self.choose(True, False):
            return self.recent(self.close)
        tensor = self.small(self.any())
        return tensor if tensor.is_floating_point() else self.small(tensor.float())

    def keep(self, result):
        if result.numel() <= self.most_elements:
            self.exact.append(result)
