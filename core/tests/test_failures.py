import dataclasses
import http.server
import json
import sqlite3
import subprocess
import sys
import threading
import traceback
import urllib.error
import urllib.request

import httpx
import pydantic
import pytest
import sqlalchemy
from pydantic_core import PydanticCustomError

from outlive import values
from outlive.errors import UnreadableValue
from outlive.runs.failures import RecordedError, describe, freeze, thaw

SECRET = "hunter2"


class Declined(Exception):
    __slots__ = ("code",)

    def __new__(cls, *, code):
        return super().__new__(cls)

    def __init__(self, *, code):
        super().__init__(f"declined: {code}")
        self.code = code


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    order: int


class Batch(ExceptionGroup):
    def __new__(cls, errors, code):
        group = super().__new__(cls, "batch", errors)
        group.code = code
        return group


class Mute(Exception):
    def __str__(self):
        raise RuntimeError


class Busy(Exception):
    def __init__(self, lock):
        self.lock, self.code = lock, 7

    def __str__(self):
        return f"locked: {self.lock.locked()}"


class Order(pydantic.BaseModel):
    cents: int = pydantic.Field(gt=0)
    items: list[int]
    sku: str
    note: str

    @pydantic.field_validator("sku")
    @classmethod
    def known(cls, sku):
        raise ValueError("no such thing")

    @pydantic.field_validator("note")
    @classmethod
    def polite(cls, note):
        raise PydanticCustomError("rude", "{word} is rude", {"word": note})


def caught(fn):
    try:
        fn()
    except Exception as error:
        return error
    raise AssertionError("it did not raise")


def replayed(error):
    return thaw(values.loads(values.dumps(freeze(error))))


def everything(error):
    """What is stored, with its bytes decoded."""
    return repr(values.loads(values.dumps(freeze(error)), strict=False))


@pytest.mark.parametrize(
    ("error", "names"),
    [
        (OSError(2, "gone", "a.pdf", None, "b.pdf"), "errno strerror filename filename2"),
        (TimeoutError(), "errno"),
        (BlockingIOError(11, "full", 5), "characters_written"),
        (caught(b"a\xff".decode), "encoding object start end reason"),
        (caught(lambda: json.loads("[1,")), "msg doc pos lineno"),
        (subprocess.CalledProcessError(3, ["ls"], b"out", b"err"), "returncode cmd stdout stderr"),
        (StopIteration(5), "value"),
        (ImportError("no", name="a", path="b"), "msg name path"),
        (caught(lambda: compile("1 +", "a.py", "exec")), "msg filename lineno offset text"),
        (KeyError(("a", frozenset([1]), int)), "args"),
        (caught(lambda: (1).nothing), "name"),
        (Declined(code=51), "code"),
        (Frozen(17), "order"),
        (Exception("plain"), "args"),
        (caught(lambda: sqlite3.connect(":memory:").execute("nonsense")), "sqlite_errorname"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_exception_keeps_its_class_text_and_data(error, names):
    back = replayed(error)
    assert (type(back), str(back), back.args) == (type(error), str(error), error.args)
    for name in names.split():
        assert values.identical(getattr(back, name), getattr(error, name))


def test_nested_groups_are_split_as_they_were():
    group = ExceptionGroup("all", [Batch([OSError(2, "gone", "a"), KeyError("k")], 7), Frozen(1)])
    back = replayed(group)
    assert (repr(back), back.exceptions[0].code) == (repr(group), 7)
    try:
        raise back
    except* FileNotFoundError as found:
        missing = found.exceptions[0].exceptions[0].filename
    except* (KeyError, Frozen):
        pass
    assert missing == "a"


@pytest.mark.parametrize("validate", [Order.model_validate_json, lambda t: Order(**json.loads(t))])
def test_a_validation_error_keeps_its_errors(validate):
    error = caught(lambda: validate('{"cents": 0, "items": 1, "sku": "x", "note": "bah"}'))
    back = replayed(error)
    assert (type(back), back.title, str(back)) == (type(error), "Order", str(error))
    assert repr(back.errors()) == repr(error.errors())


def test_causes_and_notes_come_back_and_a_long_chain_ends():
    error = first = ValueError(0)
    for number in range(1, 2000):
        outer = ValueError(number)
        outer.__cause__ = outer.__context__ = error
        error = outer
    first.__context__ = error
    error.__context__ = KeyError("meanwhile")
    error.add_note("order 17")
    back = replayed(error)
    assert back.__cause__.__cause__.args == (1997,)
    assert back.__cause__.__context__ is back.__cause__.__cause__
    assert (back.__context__.args, back.__notes__) == (("meanwhile",), ["order 17"])


@pytest.mark.parametrize(
    "use", [bool, str, len, lambda v: v == 1, lambda v: v.locked(), lambda v: isinstance(v, int)]
)
def test_using_what_could_not_be_stored_raises_and_the_rest_is_there(use):
    back = replayed(replayed(Busy(threading.Lock())))
    assert (isinstance(back, Busy), back.code, describe(back)) == (True, 7, "Busy: locked: False")
    with pytest.raises(UnreadableValue, match=r"Busy\.lock"):
        use(back.lock)


def test_a_huge_or_circular_attribute_does_not_cost_the_others():
    error = ValueError("bad")
    error.rows, error.text, error.loop, error.itself = [[0]] * 10**6, "x" * 10**8, [], error
    error.loop.append(error.loop)
    error.code = (1, 2)
    assert len(values.dumps(freeze(error))) < 10_000
    assert replayed(error).code == (1, 2)


def test_an_exception_whose_text_raises_is_still_recorded():
    assert (describe(Mute(1)), replayed(Mute(1)).args) == ("Mute", (1,))


def test_a_class_defined_in_a_function_is_caught_by_each_calls_own_handler():
    def define():
        class Local(KeyError):
            pass

        return Local

    first, second = define(), define()
    back = replayed(first("k"))
    assert isinstance(back, first)
    assert isinstance(back, second)


def test_a_class_is_imported_if_need_be_and_stood_in_for_once_it_is_gone(tmp_path, monkeypatch):
    (tmp_path / "late.py").write_text("class Late(KeyError, OSError): pass")
    monkeypatch.syspath_prepend(tmp_path)
    stored = values.dumps(freeze(__import__("late").Late("k")))
    del sys.modules["late"]
    assert type(thaw(values.loads(stored))) is sys.modules.pop("late").Late
    gone = thaw(values.loads(stored.replace(b"late", b"gone").replace(b"Late", b"Gone")))
    assert (type(gone).__name__, type(gone).__bases__) == ("Gone", (KeyError, OSError))


def test_an_earlier_releases_record_thaws():
    record = {"args": (2, "gone"), "attributes": {"order": 17}, "text": "Gone: it is"}
    back = thaw(record | {"classes": [["nowhere", "Gone"], ["builtins", "FileNotFoundError"]]})
    assert (isinstance(back, FileNotFoundError), back.errno, back.order) == (True, 2, 17)
    assert type(thaw(record | {"classes": [["nowhere", "Gone"]]})) is RecordedError


def test_a_database_error_keeps_its_statement_and_its_drivers_error(url):
    url = url.replace("postgresql:", "postgresql+psycopg:")
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    with engine.connect() as connection:
        connection.exec_driver_sql("CREATE TABLE notes (n int CONSTRAINT small CHECK (n < 5))")
        error = caught(lambda: connection.exec_driver_sql("INSERT INTO notes VALUES (9)"))
    back = replayed(error)
    assert (type(back), str(back), back.statement) == (type(error), str(error), error.statement)
    assert type(back.orig) is type(error.orig)
    if engine.name == "postgresql":
        assert back.orig.diag.constraint_name == "small"


@pytest.fixture(scope="module")
def address():
    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = b'{"error": {"code": "slow_down", "message": "Later"}}'
            self.send_response(429)
            self.send_header("Retry-After", "3")
            self.send_header("Set-Cookie", f"session={SECRET}")
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


HEADERS = {"Authorization": f"Bearer {SECRET}", "Cookie": f"a={SECRET}", "X-Api-Key": SECRET}


def by_httpx(address):
    with httpx.Client(trust_env=False, headers=HEADERS) as client:
        client.get(f"http://ann:{SECRET}@{address}/17?token={SECRET}").raise_for_status()


def by_requests(address):
    import requests

    with requests.Session() as session:
        session.trust_env = False
        session.get(f"http://ann:{SECRET}@{address}/17", headers=HEADERS).raise_for_status()


def by_openai(address):
    import openai

    with openai.OpenAI(api_key=SECRET, base_url=f"http://{address}", max_retries=0) as client:
        client.models.retrieve("17")


def by_genai(address):
    from google import genai

    options = {"base_url": f"http://{address}"}
    with genai.Client(api_key=SECRET, vertexai=False, http_options=options) as client:
        client.models.get(model="17")


@pytest.mark.parametrize(
    "ask",
    [
        by_httpx,
        by_requests,
        *(pytest.param(f, marks=pytest.mark.slow) for f in (by_openai, by_genai)),
    ],
)
def test_an_http_error_keeps_its_response_and_no_credentials(ask, address):
    error = caught(lambda: ask(address))
    back = replayed(error)
    assert (type(back), str(back)) == (type(error), str(error).replace(SECRET, "***"))
    response = back.response
    assert (response.status_code, response.headers["retry-after"]) == (429, "3")
    assert (response.json(), response.text) == (error.response.json(), error.response.text)
    assert str(response.request.url) == str(error.response.request.url).replace(SECRET, "***")
    assert getattr(back, "code", None) == getattr(error, "code", None)
    assert SECRET not in everything(error)
    assert "YW5uOmh1bnRlcjI" not in everything(error)  # ann's password, as Basic sends it


def test_urllibs_error_keeps_its_status_and_says_that_its_unread_body_is_gone(address):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with caught(lambda: opener.open(f"http://{address}/17")) as error:
        back = replayed(error)
    assert (type(back), back.code) == (urllib.error.HTTPError, 429)
    assert back.headers["retry-after"] == "3"
    assert "HTTP Error 429" in traceback.format_exception(back)[-1]
    assert SECRET not in everything(error)
    with pytest.raises(UnreadableValue, match=r"HTTPError\.file"):
        back.read()
