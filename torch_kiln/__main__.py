"""`python -m torch_kiln` is the `kiln` command, in a form that `torchrun -m` takes."""

import sys

from torch_kiln._cli import main

sys.exit(main())
