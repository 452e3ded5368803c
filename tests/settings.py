"""Each test process gets a data folder of its own, which the commands that it starts share."""

import atexit
import os
import shutil
import tempfile

os.environ["ROUNDHOUSE_HOME"] = tempfile.mkdtemp(prefix="roundhouse-test-")
atexit.register(shutil.rmtree, os.environ["ROUNDHOUSE_HOME"], ignore_errors=True)
# Nothing can listen on port 0, and a key in the environment hides the user's key file.
os.environ |= {"VAST_URL": "http://127.0.0.1:0", "VAST_API_KEY": "no-key-in-tests"}
os.environ.pop("RAY_ADDRESS", None)  # the user's own cluster

from dashboard.settings import *  # noqa: E402, F403
from dashboard.settings import DATABASES  # noqa: E402

DATABASES["default"]["TEST"] = {"NAME": str(DATABASES["default"]["NAME"])}
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
