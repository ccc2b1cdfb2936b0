"""What `import torch_xla` finds in a process that multiprocessing spawned after `install()`."""

import importlib

import torch_kiln

torch_kiln.xla.install(force=True)
# The import that is under way returns what this one leaves in sys.modules.
importlib.import_module("torch_xla")
