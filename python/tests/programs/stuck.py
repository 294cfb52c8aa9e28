"""Instance 1 sleeps where the others do not. Each prints the frames that Python itself sees."""

import json
import os
import sys
import threading
import time
import traceback


def rest():
    frames = traceback.extract_stack()
    own = [{"function": it.name, "file": it.filename, "line": it.lineno} for it in frames]
    own[-1]["line"] += 3  # The last line of this function.
    sys.stdout.write(json.dumps(own) + "\n"), sys.stdout.flush(), time.sleep(600)


def größe_行():
    yield sorted(
        [1],
        key=lambda _: rest(),
    )


threading.Thread(target=threading.Event().wait, daemon=True).start()
if os.environ["RANK"] == "1":
    for _ in größe_行():
        pass
elif "collective" in sys.argv:
    import popdist

    popdist.barrier()
else:
    rest()
