"""tenure tenants apply."""

import re
import tomllib

import pytest

from tenure.gateway.tenancy.declared import BadTenantsFile, parse_declared
from tests.support.system import ROOT

DOCUMENTED = re.search(r"```toml\n(.*?)```", (ROOT / "docs/tenants.md").read_text(), re.DOTALL)[1]


def test_a_file_is_applied_whole_or_not_at_all_and_a_second_run_changes_nothing(tenure, tmp_path):
    (file := tmp_path / "tenants.toml").write_text(DOCUMENTED)
    planned = tenure.json("tenants", "apply", file, "--dry-run")["changes"]
    assert not tenure.data_dir.exists()
    tenure("tenants", "create", "by-hand", "--rpm", "5")
    applied = tenure.json("tenants", "apply", file)
    assert (applied["changes"], applied["unlisted"], "tnr_" in str(applied)) == (planned, ["by-hand"], False)
    assert [change["tenant"] for change in planned] == [None, "acme", "proxy.internal"]
    assert tenure.json("tenants", "apply", file)["changes"] == []

    tenure("tenants", "suspend", "acme")
    tenure("tenants", "close", "by-hand")
    changed = DOCUMENTED.replace('tpm = "1M"', 'RPM = "unlimited"') + "[tenants.new]\nprefix-cache = false\n"
    file.write_text(changed + "[tenants.by-hand]\n")
    assert "In [tenants.by-hand]: The tenant 'by-hand' is closed" in tenure("tenants", "apply", file, status=2).stderr
    file.write_text(changed, "utf-8-sig")
    assert tenure("tenants", "apply", file, "--create-keys").stdout.count("tnr_") == 1
    listed = {one["tenant"]: one for one in tenure.json("tenants", "list")["tenants"]}
    acme, proxy, new = listed["acme"], listed["proxy.internal"], listed["new"]
    assert (acme["rpm"], acme["tpm"], acme["monthly_tokens"], bool(acme["suspended_at"])) == (None, None, 500e6, True)
    assert (proxy["rpm"], proxy["isolate_users"], proxy["active_keys"]) == (600, True, 0)
    assert (new["prefix_cache"], new["active_keys"]) == (False, 1)
    history = "SELECT action FROM admin_actions WHERE subject = 'acme' ORDER BY seq"
    actions = tenure.json("audit", "sql", history, status=1)["rows"]  # no server has signed this log yet
    assert [row["action"] for row in actions] == ["tenant_created", "tenant_suspended", "tenant_updated"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[tenant.a]", "The file has 'tenant', which is not a setting. Did you mean tenants?"),
        ("[[tenants]]\nname = 'a'", "as in [tenants.acme]"),
        ("[tenants.a]\nrmp = 5", "[tenants.a] has 'rmp', which is not a setting. Did you mean rpm?"),
        ("[tenants.'a b']\nrpm = 0", 'In [tenants."a b"]: rpm is 0'),
        ("[tenants.a]\nrpm = true", "In [tenants.a]: rpm is True"),
        ("[tenants.acme.com]", 'as in [tenants."acme.com"]'),
        ("[tenants._a]", "In [tenants._a]: '_a' cannot be a name"),
        ("[tenants.a]\nisolate_users = 'no'", "Use true or false"),
        ("[tenants.a]\nkv_tokens = 1\nkv-tokens = 2", "twice"),
        ("[defaults]\nspeculation = false", "[defaults] has 'speculation'"),
        ("tenants.a = 5", "[tenants.a] should be a table"),
    ],
)
def test_a_mistake_is_named_with_its_place(text, said):
    with pytest.raises(BadTenantsFile, match=re.escape(said)):
        parse_declared(tomllib.loads(text))
