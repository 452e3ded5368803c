import pytest

from scheduler_app.actions import renting
from scheduler_app.backends.cloud.vast import offers
from scheduler_app.backends.cloud.vast.standin import Fault, market
from scheduler_app.errors import BadInput
from scheduler_app.spec.settings import Settings
from tests.support import run_command
from tests.vast import sent

pytestmark = pytest.mark.django_db(transaction=True)


def search(**given):
    return renting.search(Settings.parse(given))[0]


@pytest.mark.parametrize(
    ("written", "names"),
    [
        *(
            (text, ["RTX 4090"])
            for text in ("RTX_4090", "RTX 4090", "rtx4090", "4090", "NVIDIA GeForce RTX 4090")
        ),
        ("3080ti, h100_sxm, RTX A6000, Tesla V100", ["RTX 3080 Ti", "H100 SXM", "RTX A6000", "Tesla V100"]),
        ("4070 ti super, rtx 4080 super, RTX 4090D", ["RTX 4070S Ti", "RTX 4080S", "RTX 4090D"]),
        ("Titan RTX, Q RTX 8000", ["Titan RTX", "Q RTX 8000"]),
    ],
)
def test_gpu_names_are_spelled_as_the_service_does(written, names):
    assert offers.gpu_names(Settings.parse({"gpu_type": written})) == names


def test_a_family_finds_its_members_and_no_other_gpu(vast):
    for written, names in {
        "A100": {"A100 PCIE", "A100 SXM4"},
        "h100": {"H100 PCIE", "H100 SXM"},
        "A100-SXM, H100 PCIe": {"A100 SXM4", "H100 PCIE"},
        "A10": {"A10"},
        "V100, t4": {"Tesla V100", "Tesla T4"},
        "A6000, RTX 6000 Ada": {"RTX A6000", "RTX 6000Ada"},
    }.items():
        assert {offer.gpu_name for offer in search(gpu_type=written)} == names


def test_offers_are_ranked_by_speed_for_the_dollar_even_past_the_services_cut(vast, monkeypatch):
    monkeypatch.setattr(market, "ROW_CAP", 12)  # The 12 cheapest are all RTX 3060s.
    found = search(nodes=1)
    assert (found[0].gpu_name, found[0].speed) == ("RTX 4090", 97)
    assert found[0].speed_per_dollar == pytest.approx(97 / (0.28 * 1.03 + 32 * 0.15 / 720 + 0.04 + 0.005))
    assert found == sorted(found, key=lambda offer: -offer.speed / offer.all_in)
    assert search(nodes=1, gpus=0)[0].gpu_name == "RTX 3060"


def test_an_offer_without_a_score_is_guessed_from_its_like_or_its_tflops(vast):
    def guessed(**given):
        return [
            offer.speed for offer in search(nodes=1, gpu_type="A100 SXM4", **given) if offer.speed_is_guessed
        ]

    assert (guessed(), guessed(min_bandwidth=950)) == ([120], [19.5])


def test_prices_are_read_as_written_and_renting_needs_a_budget():
    assert Settings.parse({"max_price": "$0.40/h", "budget": "20 USD"}).max_price == 0.4
    for given, complaint in [
        ({"backend": "vast"}, "needs a budget"),
        ({"budget": "1,5"}, "budget cannot be 1,5"),
        ({"country": "Germany"}, "two-letter"),
        ({"env": ["VAST_API_KEY"]}, "never sent to a node"),
    ]:
        with pytest.raises(BadInput, match=complaint):
            Settings.parse(given)


@pytest.mark.parametrize("service_filters", [True, False])
def test_every_filter_holds_even_if_the_service_ignores_it(vast, monkeypatch, service_filters):
    if not service_filters:
        monkeypatch.setattr(market, "matches", lambda row, filters: True)
    found = search(
        nodes=1, gpu_memory=24, max_price=0.31, country="us, pl", min_bandwidth=500, min_reliability=0.99
    )
    assert [offer.id for offer in found] == [7034, 7020, 7024]


def test_offers_are_ranked_with_their_disk_and_traffic(vast):
    best, *others = search(gpu_type="RTX_4090", disk=100)
    assert best.hourly == pytest.approx(0.28 * 1.03 + 100 * 0.15 / 720)
    assert others[-1].hourly < best.hourly  # its traffic costs ten times as much
    vast.offers[7032]["inet_down_cost"] = 0.002
    assert search(gpu_type="RTX_4090", disk=101, traffic=0)[0].id == 7032


def test_a_bid_has_a_margin_and_stays_within_max_price(vast):
    found = search(gpu_type="RTX_4090", interruptible=True, max_price=0.185)
    least = {row.id: row.min_bid for _, rows in offers._cache.values() for row in rows}
    assert all(least[offer.id] <= offer.bid and offer.hourly <= 0.185 for offer in found)
    assert found[0].bid == pytest.approx(least[found[0].id] * 1.1, abs=1e-4)


@pytest.mark.parametrize(
    ("given", "setting", "advice"),
    [
        ({"gpu_type": "4090", "max_price": 0.1, "nodes": 3}, "max_price", "Raise max-price to 0.31"),
        ({"gpu_type": "RTX 409"}, "gpu_type", "Did you mean RTX 4090"),
        ({"country": "DE"}, "country", "Loosen country"),
        ({"min_cuda": 14}, "min_cuda", "Loosen min-cuda"),
        ({"gpu_type": "V100", "precision": "bf16"}, "precision", "only emulate bf16"),
        ({"gpu_count": 3}, "gpu_count", "Change gpu-count"),
        ({"gpu_type": "4090", "nodes": 30}, "nodes", "Only 9 of 30.*lower nodes to 9"),
    ],
)
def test_too_few_offers_say_which_filter_to_loosen(vast, given, setting, advice):
    with pytest.raises(BadInput, match=advice) as refusal:
        search(**given)
    assert refusal.value.field == setting


def test_the_search_quota_is_named_and_never_tried_again(vast, monkeypatch):
    earlier = search()
    monkeypatch.setattr(offers, "CACHE_SECONDS", 0)
    vast.faults.always(Fault.SEARCH_QUOTA)
    assert search() == earlier
    with pytest.raises(BadInput, match="quota is used up"):
        search(gpu_type="4090")
    assert vast.faults.fired[Fault.SEARCH_QUOTA] == 1


def test_the_command_shows_the_hourly_total_and_rents_nothing(vast):
    done = run_command(
        "offers", "--gpu-type", "RTX_4090", "--nodes", 3, "--max-price", "$0.40", "--budget", 20
    )
    assert done.returncode == 0, done.stderr
    assert "3 machines with RTX 4090: $0.97 an hour" in done.stdout and "must stay on" in done.stdout
    # These are near each other, and the cheapest three are not.
    assert [line.split()[-1] for line in done.stdout.splitlines()[1:4]] == ["US", "CA", "US"]
    assert not sent(vast, "create")
