import pytest

from pilothouse.config import load_config
from pilothouse.errors import ConfigError

GOOD = '[schedules.digest]\ncron = "0 9 * * *"\ntext = "Report."\n'


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (GOOD.replace("0 9", "0 25"), "schedules.digest: the hour in the cron expression '0 25"),
        (GOOD.replace("Report.", " "), "schedules.digest: the text is blank"),
        (GOOD.replace("digest", '"my digest"'), "'my digest' cannot name a schedule"),
        (GOOD.replace('text = "Report."', ""), "schedules.digest.text is missing"),
        (GOOD + 'timezone = "UTC"', "did you mean time_zone"),
        (GOOD + 'time_zone = "Berlin"', "schedules.digest.time_zone is not valid; give an IANA time zone"),
        (GOOD + 'agent = "nobody"', "schedules.digest.agent is 'nobody', which is not defined"),
        (GOOD + 'overlap = "queue"', "schedules.digest.overlap is not valid.*'replace'"),
        (GOOD + 'missed = "all"', "set overlap to allow"),
        (GOOD + 'tenant = "acme"', "multi_tenant = true"),
        (GOOD + 'session = "ses_1"', "only ids start with ses_"),
        (GOOD + "metadata = {day = 2027-01-01}", "schedules.digest.metadata.day"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, said):
    (file := tmp_path / "pilothouse.toml").write_text(text)

    with pytest.raises(ConfigError, match=said):
        load_config(file)
