"""Tables under several ranks. The checks are in on_ranks.py."""

import pytest

from tests.support import run_python
from torch_kiln.embeddings import ShardedEmbeddingBags


def test_every_check_passes(tmp_path):
    result = run_python("-m", "tests.embeddings.on_ranks", tmp_path, OMP_NUM_THREADS=1)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "passed" in result.stdout


def test_sharding_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ShardedEmbeddingBags([(3, 2)])
