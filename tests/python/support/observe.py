"""What a rank can see of its group from outside the library."""

import json
import os
import re
import subprocess
import time
import urllib.request

from support.group import command


def scrape(url=None):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return opener.open(url or os.environ["CROSSDOCK_METRICS_URL"], timeout=10).read().decode()


def metric(name, url=None, **labels):
    """The sum of the matching series, in this rank's pod or at `url`."""
    total = 0.0
    for found, value in re.findall(rf"^crossdock_{name}\{{(.*)\}} (\S+)$", scrape(url), re.MULTILINE):
        found = dict(re.findall(r'(\w+)="([^"]*)"', found))
        total += float(value) * all(found[label] == str(wanted) for label, wanted in labels.items())
    return total


def status(socket=None, text=False):
    environment = {**os.environ, **({"CROSSDOCK_SOCKET": socket} if socket else {})}
    output = subprocess.check_output(command("status", *([] if text else ["--json"])), env=environment, text=True)
    return output if text else json.loads(output)


def raises(kind, call, *words, ranks=None):
    """Checks the error that `call` raises, and returns it."""
    try:
        call()
    except kind as error:
        assert type(error) is kind, repr(error)
        assert all(word in str(error) for word in words), f"{words} are not all in: {error}"
        assert ranks is None or error.ranks == ranks, f"{error.ranks} are blamed for: {error}"
        return error
    raise AssertionError(f"no {kind.__name__} about {words}")


def eventually(look):
    """Waits for `look` to give something true. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + 60
    while not (found := look()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found
