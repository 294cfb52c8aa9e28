"""Prints what torchrun's workers can see, and fails in the way that its first argument names."""

import json
import os
import sys

PREFIXES = ("RANK", "LOCAL_", "GROUP_", "ROLE_", "WORLD_", "TORCH_NCCL", "CUDA_", "TORCHELASTIC_")
# These are the launcher's to choose, or tell of its insides.
OWN = ("RUN_ID", "ERROR_FILE", "USE_AGENT_STORE", "SIGNALS_TO_HANDLE")
seen = {k: it for k, it in os.environ.items() if k.startswith(PREFIXES) and not k.endswith(OWN)}
seen["arguments"] = sys.argv[1:]
seen["has an error file"] = os.path.isdir(os.path.dirname(os.environ["TORCHELASTIC_ERROR_FILE"]))
if "named" in sys.argv:
    seen["id"] = os.environ["TORCHELASTIC_RUN_ID"]
os.write(1, f"out {json.dumps(seen, sort_keys=True)}\n".encode())
os.write(2, f"err {os.environ['RANK']}\n".encode())

if "flaky" in sys.argv and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    sys.exit(3)
if "record" in sys.argv:
    from torch.distributed.elastic.multiprocessing.errors import record

    @record
    def fail():
        os.close(2)
        raise ValueError("only in the file")

    fail()
