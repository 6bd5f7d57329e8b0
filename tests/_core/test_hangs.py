import subprocess
import sys

# The collector is set to start at the first frame object that the watcher's look makes. The finalizer then
# lets a thread end, which needs the lock that the interpreter holds during that look.
GARBAGE_DURING_A_LOOK = """
import gc, sys, threading, time
from ray_torchsource._core import hangs

class Garbage:
    def __del__(self):
        may_end.set()
        time.sleep(0.05)

def make_garbage(event, arguments):
    if event == "sys._current_frames":
        garbage = Garbage()
        garbage.itself = garbage
        del garbage
        gc.set_threshold(gc.get_count()[0] + 2)

may_end = threading.Event()
gc.collect()
for _ in range(20):
    threading.Thread(target=may_end.wait, daemon=True).start()
sys.addaudithook(make_garbage)
list(hangs._in_progress())
print(gc.isenabled())
"""


def test_the_watcher_does_not_deadlock_with_a_thread_that_ends_during_a_collection():
    assert subprocess.check_output([sys.executable, "-c", GARBAGE_DURING_A_LOOK], timeout=30) == b"True\n"
