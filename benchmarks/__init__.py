"""Compares Kiln with eager PyTorch and other peers. Run it with `./dev bench`."""

import os
import sys

# Both engines report their use to their makers unless stopped before they are imported.
# Without its package for that, OpenVINO falls back on a stub that sends nothing.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None
