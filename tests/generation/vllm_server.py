"""The vLLM that tests start: the stand-in, or the real one that the variable `VLLM_COMMAND` names."""

import os
import shlex
import sys
from pathlib import Path

IS_REAL = "VLLM_COMMAND" in os.environ
COMMAND = os.getenv("VLLM_COMMAND") or shlex.join([sys.executable, str(Path(__file__).with_name("vllm_stand_in.py"))])
WIDE_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
"""For `tiny`. vLLM's attention on the CPU takes no head that is narrower than 32."""
