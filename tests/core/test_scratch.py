import sqlite3
import threading

import pytest

from asrkit.core.scratch import DiskMap


def test_a_map_is_closed_by_whichever_thread_drops_it():
    maps = [DiskMap()]
    database = maps[0]._database
    thread = threading.Thread(target=maps.clear)
    thread.start()
    thread.join()
    with pytest.raises(sqlite3.ProgrammingError, match="closed database"):
        database.execute("SELECT 1")
