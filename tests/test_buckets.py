"""A bucket that returns 429, 503 and timeouts loses no checkpoint, and admits one writer."""

import subprocess
import sys

import bucket_scenarios


def test_scenarios_pass_in_a_faulty_bucket():
    """They share a process, since starting one takes longer than most of them."""
    names = [name for name in vars(bucket_scenarios) if name.startswith("check_")]
    command = [sys.executable, bucket_scenarios.__file__, *names]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
