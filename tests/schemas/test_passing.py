"""What is read from a request that passes through, however it is spelt."""

import asyncio
import json
from base64 import b64encode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carpool.dispatch.ownership import Owners
from carpool.schemas.bodies import forms
from carpool.schemas.dialects import DIALECTS, resolve
from carpool.schemas.dialects.state import Made
from carpool.schemas.errors import Refusal
from carpool.schemas.planning.passing import outgoing
from carpool.schemas.planning.planner import Planner
from tests.schemas.planning import GENERATE, RESPONSES, Records, checked, plan, usual_settings

FORM = "multipart/form-data; boundary=cut"
EDITS = "/v1/images/edits"
GOOGLE = "https://generativelanguage.googleapis.com"


def part(disposition, content, more=""):
    return f"--cut\r\nContent-Disposition: form-data; {disposition}{more}\r\n\r\n{content}\r\n"


def packed(*parts):
    return {"base64": b64encode("".join([*parts, "--cut--\r\n"]).encode()).decode()}


def ids_in(body, url, **options):
    return {each.id for each in plan(body, url, **options).references}


@pytest.mark.parametrize(
    "named",
    [
        part('name="file_id"', "theirs"),
        part("name=file_id", "theirs"),
        part('name="file_id"; filename="a"', "theirs"),
        part('name="images[0][file_id]"', "theirs"),
        part('name="mask.file_id"', "theirs"),
        part('name="file_ids[]"', "theirs"),
        part('name="video[id]"', "theirs"),
        part('name="images"', ' [{"file\\u005fid": "theirs"}]'),
    ],
)
def test_an_id_is_found_in_any_field_of_a_form(named):
    assert ids_in(packed(part('name="prompt"', "a"), named), EDITS, content_type=FORM) == {"theirs"}


@pytest.mark.parametrize(
    "doubtful",
    [
        part('name="a"; name="file_id"', "theirs"),
        part("name*=utf-8''file_id", "theirs"),
        part('name="file%5Fid"', "theirs"),
        part('name="a"', "theirs", '\r\nContent-Disposition: form-data; name="file_id"'),
        part('name="file_id"', "dGhlaXJz", "\r\nContent-Transfer-Encoding: base64"),
        part('name="a"', '\n--cut\nContent-Disposition: form-data; name="file_id"\n\ntheirs'),
        part('name="a"', "a") + "--cut--\r\n" + part('name="file_id"', "theirs"),
        part('name="model"', "cheap") + part('name="model"', "dear"),
        part('name="images"', '{"file_id": "theirs", "file_id": null}'),
    ],
)
def test_a_form_that_parsers_may_read_differently_is_refused(doubtful):
    with pytest.raises(Refusal, match="form"):
        plan(packed(doubtful), EDITS, content_type=FORM)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(st.sampled_from([*part('name="a"', "b").partition("\r\n"), "--", "\n", '"', "cut"]))
)
def test_any_bytes_are_a_form_or_a_refusal(pieces):
    body = "".join([*pieces, "--cut--"]).encode()
    try:
        parts = forms.read_form(FORM, body)
    except Refusal:
        return
    again = forms.read_form(FORM, forms.with_field(FORM, parts, "model", "m"))
    assert again[1:] == parts


def test_the_provider_gets_only_the_one_of_two_equal_keys_that_was_checked():
    planned = plan('{"file_ids": ["theirs"], "file_ids": []}', "/v1/vector_stores")
    assert (planned.references, outgoing(planned)[0]) == ((), b'{"file_ids":[]}')


def batch_of(content):
    return packed(part('name="purpose"', "batch"), part('name="file"; filename="a"', content))


def test_a_batch_file_is_read_as_any_editor_may_have_saved_it():
    lines = [json.dumps({"body": {"model": "m", "previous_response_id": id}}) for id in "ab"]
    for content in ("\n".join(lines), "\ufeff" + "\r\n\r\n".join(lines) + "\r\n"):
        assert ids_in(batch_of(content), "/v1/files", content_type=FORM) == {"a", "b"}


@pytest.mark.parametrize("line", ['{"body": {"file_id": "theirs"}, "body": {}}', '{"body":', "a,b"])
def test_a_batch_file_that_cannot_be_checked_is_refused_by_its_line(line):
    with pytest.raises(Refusal, match="Line 2 of the batch file"):
        plan(batch_of(f"{{}}\n{line}"), "/v1/files", content_type=FORM)


@pytest.mark.parametrize(
    "query", ["key=a", "%6Bey=a", "api-key=a", "_method=GET", "a=b;key=c", "a#"]
)
def test_a_query_cannot_choose_another_key_or_method(query):
    with pytest.raises(Refusal, match="query"):
        plan("null", f"/v1/files?{query}", method="GET")


@pytest.mark.parametrize(
    "uri",
    [
        *("files/a", "a", "gs://bucket/a", f"{GOOGLE}/v1beta/files/a", f" {GOOGLE}/v1/files/a"),
        *(f"{GOOGLE.upper()}.:443/v1beta/%66iles/a", f"{GOOGLE}/v1/files/b/../a"),
        *("https://example.org/v1beta/files/a?b", "https://example.org\\@other.example/a"),
    ],
)
def test_an_address_that_may_lead_to_a_stored_file_needs_an_owner(uri):
    with pytest.raises(Refusal, match="allow_state"):
        checked({"contents": [{"parts": [{"fileData": {"fileUri": uri}}]}]}, GENERATE)


@pytest.mark.parametrize(
    "uri",
    [
        f"{GOOGLE}/v1beta/files/own:download/../theirs",
        f"{GOOGLE}\\v1beta\\files\\theirs#/v1beta/files/own",
    ],
)
def test_an_address_cannot_pass_for_another_files(uri):
    assert ids_in({"contents": [{"parts": [{"fileData": {"fileUri": uri}}]}]}, GENERATE) == {uri}


def test_a_web_sites_own_files_are_public_in_openais_api():
    def picture(url):
        return {"model": "m", "input": [{"content": [{"type": "input_image", "image_url": url}]}]}

    for url in ("https://example.org/api/v1/files/a/content", "https://example.org/v1/files/a"):
        assert ids_in(picture(url), RESPONSES) == set()
    assert ids_in(picture(f"{GOOGLE}/v1beta/files/a"), RESPONSES) == {"files/a"}


def test_a_citation_that_is_sent_back_names_nothing():
    cited = {"type": "file_citation", "file_name": "a.pdf", "document_uri": "a.pdf"}
    said = {"type": "model_output", "content": [{"type": "text", "annotations": [cited]}]}
    assert ids_in({"model": "m", "input": [said]}, "/v1beta/interactions") == set()


@pytest.mark.parametrize("uri", ["https://example.org/files/a", "https://youtu.be/a?b=c"])
def test_a_public_address_needs_none(uri):
    assert ids_in({"contents": [{"parts": [{"fileData": {"fileUri": uri}}]}]}, GENERATE) == set()


@pytest.mark.parametrize(
    "fields",
    [
        {"Previous_Response_ID": "theirs"},
        {"conversation": {"ID": "theirs"}},
        {"Input": [{"id": "theirs"}]},
        {"input": [{"id": "theirs", "role": "user", "content": "a", "TYPE": "item_reference"}]},
        {"input": [{"type": "image_generation_call", "id": "theirs", "content": "a"}]},
        {"input": [{"type": "a_new_kind", "id": "theirs", "call_id": "a"}]},
        {"a_new_field": {"file_id": "theirs"}},
        {"previous_response_id": ["theirs"]},
        {"previous_response_id": 7},
        {"request_id": "theirs"},
    ],
)
def test_no_other_spelling_hides_an_id(fields):
    with pytest.raises(Refusal, match="allow_state"):
        checked({"model": "m", "input": "a"} | fields, RESPONSES)


def test_bytes_are_taken_only_for_an_upload_that_has_begun():
    start = {"base64": b64encode(b'{"file": {"name": "files/theirs"}}').decode()}
    options = {"content_type": "application/json"}
    assert ids_in(start, "/upload/v1/files?upload_id=a", **options) == {"a"}
    with pytest.raises(Refusal, match="in one piece"):
        plan(start, "/upload/v1/files", **options)


def test_a_callers_own_data_names_nothing():
    call = {"type": "tool_use", "id": "1", "name": "read", "input": {"file_id": "on our disk"}}
    tool = {"name": "read", "input_schema": {"properties": {"file_id": {"type": "string"}}}}
    body = {"model": "claude", "tools": [tool], "messages": [{"content": [call]}]}
    assert ids_in(body, "/v1/messages") == set()
    result = {"functionResponse": {"name": "read", "response": {"uri": "on our disk"}}}
    assert ids_in({"contents": [{"parts": [result]}]}, GENERATE) == set()


def test_every_read_names_an_id_or_is_a_list_that_is_filtered():
    for endpoint in (each for dialect in DIALECTS.values() for each in dialect.passed):
        if "id}" not in endpoint.path and "GET" in endpoint.methods:
            assert endpoint.lists, endpoint.path


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_path_that_every_api_has_goes_to_the_one_named(dialect):
    assert resolve("/v1/files", "GET", dialect).dialect.name == dialect


def test_a_record_is_void_once_its_route_points_elsewhere():
    records, body = Records(), {"model": "m", "input": "a", "previous_response_id": "resp_1"}

    def place(settings):
        planned = plan(body, RESPONSES, by=Planner(settings.policy()))
        return asyncio.run(Owners(settings, records, clock=lambda: 0).placed(planned))

    owners = Owners(usual_settings(), records, clock=lambda: 0)
    asyncio.run(owners.remember([Made("resp_1")], tenant="default", route="main"))
    assert place(usual_settings()).lane.route == "main"
    with pytest.raises(Refusal, match="allow_state"):
        place(usual_settings({"base_url": "https://another.example/v1"}))


def test_on_a_route_that_nobody_shares_the_provider_judges_what_another_route_made():
    address = "https://provider.example/v1"
    routes = {n: {"base_url": address, "api_key_env": f"KEY_{n}", "models": [n]} for n in "ab"}
    settings = usual_settings(routes=routes, tenants={})
    owners = Owners(settings, Records(), clock=lambda: 0)
    for route in routes:
        asyncio.run(owners.remember([Made(f"of_{route}")], tenant="default", route=route))

    for more in ({}, {"conversation": "of_b"}):
        body = {"model": "b", "input": "a", "previous_response_id": "of_a"} | more
        planned = plan(body, RESPONSES, by=Planner(settings.policy()))
        assert asyncio.run(owners.placed(planned)).lane.route == "b"
