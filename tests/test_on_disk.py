"""The set and the map on disk behave as Python's own."""

from concurrent.futures import ThreadPoolExecutor

from hypothesis import given, settings
from hypothesis import strategies as st

from segserve.system.on_disk import DiskMap, DiskSet


@settings(max_examples=50)
@given(st.lists(st.tuples(st.text("aA/\0é\udcff\U0001f600\uffff", max_size=3), st.integers())))
def test_keys_keep_their_order_and_sort_as_text(items):
    wanted, keys, values = dict(items), DiskSet(key for key, _ in items), DiskMap(items)
    assert (list(keys), list(keys.sorted())) == (list(wanted), sorted(wanted))
    assert list(values) == list(wanted.values())
    assert list(values.sorted()) == [wanted[key] for key in sorted(wanted)]
    assert len(keys) == len(values) == len(wanted)
    assert all(key in keys and values[key] == wanted[key] for key in wanted)
    assert "other" not in keys and values.get("other") is None


def test_each_key_is_new_to_one_thread():
    keys, names = DiskSet(), [f"{number:0900}" for number in range(1000)]
    with ThreadPoolExecutor(3) as threads:
        new = threads.map(lambda _: sum(map(keys.add, names)), range(3))
    assert sum(new) == 1000 and list(keys.sorted()) == names
