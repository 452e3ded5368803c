"""Each test process gets a data folder of its own, which the commands that it starts share."""

import atexit
import os
import shutil
import tempfile

from tests import services

os.environ["ROUNDHOUSE_HOME"] = tempfile.mkdtemp(prefix="roundhouse-test-")
atexit.register(shutil.rmtree, os.environ["ROUNDHOUSE_HOME"], ignore_errors=True)
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # or torch's idle threads spin on the cores that other tests need
# Nothing can listen on port 0, and a key in the environment hides the user's key file.
os.environ |= {"VAST_URL": "http://127.0.0.1:0", "VAST_API_KEY": "no-key-in-tests"}
for name in ("RAY_ADDRESS", "ROUNDHOUSE_SERVER", "ROUNDHOUSE_TOKEN"):  # the user's own cluster and server
    os.environ.pop(name, None)
# Never the user's own servers. With TEST_ON=postgresql each test process starts a pair on these ports.
os.environ |= services.addresses() if os.environ.get("TEST_ON") == "postgresql" else services.NONE

from dashboard.settings import *  # noqa: E402, F403
from dashboard.settings import DATABASES  # noqa: E402

DATABASES["default"]["TEST"] = {"NAME": str(DATABASES["default"]["NAME"])}
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
