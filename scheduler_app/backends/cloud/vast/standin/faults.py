import math
import threading
from collections import Counter
from enum import StrEnum, auto


class Fault(StrEnum):
    # A create
    OFFER_GONE = auto()  # 400, as seen live
    OFFER_GONE_404 = auto()  # as documented
    OFFER_GONE_410 = auto()
    BID_TOO_LOW = auto()  # success is false, and a stopped instance exists
    NO_CREDIT = auto()
    SPEND_LIMIT = auto()
    BAD_INPUT = auto()
    CREATE_REPLY_LOST = auto()  # made, and the connection drops
    CREATE_502 = auto()  # made, and a gateway answers in HTML
    CREATE_LOST = auto()  # not made, and the connection drops
    # The next instance
    NEVER_BOOTS = auto()
    BOOT_ERROR = auto()
    MISSING_IMAGE = auto()
    PRICE_RISES = auto()
    LATE_LISTING = auto()
    LATE_PORTS = auto()
    DEAD_DIRECT_PORT = auto()
    LATE_KEY = auto()
    KEY_REFUSED = auto()
    KEY_FILE_UNSAFE = auto()  # authorized_keys has a mode that sshd rejects
    NO_PACKAGES = auto()  # apt-get fails
    BROKEN_GPU = auto()
    MISSING_GPU = auto()  # nvidia-smi lists one fewer than was rented
    GPU_UNUSED = auto()  # it passes the check, and the job's torch trains on the CPU
    P2P_HANGS = auto()  # a collective hangs unless NCCL_P2P_DISABLE is set
    COLLECTIVES_HANG = auto()
    SLOW_GPU = auto()  # only for a job that paces itself by STANDIN_GPU_SPEED
    SLOW_LINK = auto()
    OUTBID = auto()  # these five strike a while after it boots
    HEARTBEAT_MISSED = auto()
    OFFLINE = auto()
    EXITS = auto()
    KEY_WIPED = auto()
    # Other requests
    DESTROY_FAILS = auto()
    DESTROY_IGNORED = auto()  # says success, and goes on billing
    ATTACH_FAILS = auto()
    LIST_FAILS = auto()
    LIST_PARTIAL = auto()
    RATE_LIMITED = auto()  # in each of the three forms in turn
    SEARCH_QUOTA = auto()
    TWO_FACTOR = auto()  # is demanded for a listing, a create or a destroy


class Faults:
    """Each strikes the next so many requests or instances that it applies to."""

    def __init__(self) -> None:
        self.fired: Counter[Fault] = Counter()
        self._left: dict[Fault, float] = {}
        self._lock = threading.Lock()

    def arm(self, fault: Fault, times: float = 1) -> None:
        self._left[fault] = times

    def always(self, fault: Fault) -> None:
        self.arm(fault, math.inf)

    def strikes(self, fault: Fault) -> bool:
        with self._lock:
            if self._left.get(fault, 0) < 1:
                return False
            self._left[fault] -= 1
            self.fired[fault] += 1
            return True
