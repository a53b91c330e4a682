"""What one pass changes, as the diff of two short listings."""

import difflib
import itertools

from support import assert_same, on_device


def changes(kind, order, name, show, fn, args, **options):
    """Run `fn` and compare it with eager. `order` names the built-in passes, and `show` makes a listing."""
    tolerances = {"rtol": 0.05, "atol": 0.05} if "auto_cast" in options else {}
    listings = []

    def record(subject, context):
        listings.append(show(subject, context))

    previous = order[: order.index(name)][-1:]
    observers = [kind("before", record, after=previous), kind("after", record, after=name)]
    ours, theirs = ([x.clone() for x in args] for _ in range(2))
    got = on_device(fn, plugins=observers, **options)(*ours)
    assert_same((got, ours), (fn(*theirs), theirs), **tolerances)
    pairs = zip(listings[::2], listings[1::2], strict=True)
    diffs = [difflib.unified_diff(*pair, n=100) for pair in pairs]
    lines = [line for diff in diffs for line in itertools.islice(diff, 3, None)]
    assert lines, f"{name} changed nothing"
    return "\n".join(lines)
