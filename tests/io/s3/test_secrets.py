"""Credentials appear in no output, log or error."""

import functools
import gzip
import logging
import traceback

import pytest
from s3_server import KEY, SECRET, put, refusal, xs
from support import mixed_frame
from werkzeug import Response

import dask_reduce as dr
from dask_reduce.io.output import Output
from dask_reduce.reducer.jobs import run_job


def failure(work):
    with pytest.raises(dr.ReduceError) as raised:
        work()
    return "".join(traceback.format_exception(raised.value))


def test_storage_options_reach_no_record(fs, bucket, server, caplog):
    caplog.set_level(logging.INFO)
    put(fs, f"{bucket}/lake/a.parquet", mixed_frame())
    lake = dr.read(f"{bucket}/lake", storage_options=server.options)
    run_job(dr.Reducer(max_loss=None), lake, "label", f"{bucket}/out", False)
    texts = [repr(fs.cat_file(name)) for name in fs.find(f"{bucket}/out")]
    texts += map(repr, (lake, vars(lake), vars(Output(f"{bucket}/next", False, ()))))
    server.before = lambda request: refusal("AccessDenied", 403, f"{KEY} may not use {SECRET}")
    texts += map(
        failure,
        (
            lake.compute,
            lambda: dr.read(f"{bucket}/lake"),
            lambda: dr.load(f"{bucket}/out/plan.json"),
            lambda: dr.write_parquet(mixed_frame(), f"{bucket}/next"),
        ),
    )
    assert "*** may not use ***" in texts[-1]
    for url in (bucket.replace("//", f"//{KEY}:{SECRET}@"), f"{bucket}/a?Signature={SECRET}"):
        for use in (dr.read, dr.load, functools.partial(dr.write_parquet, mixed_frame())):
            texts.append(failure(functools.partial(use, url)))
            assert "storage_options" in texts[-1]
    assert not [text for text in (*texts, caplog.text) if "dummy" in text]


@pytest.mark.parametrize("name", ["a.parquet", "a.csv.gz"])
@pytest.mark.parametrize("secret", ["password", "signature"])
def test_secrets_in_a_web_url_reach_no_record(fs, bucket, server, caplog, name, secret):
    caplog.set_level(logging.INFO)
    put(fs, f"{bucket}/a.parquet", {"x": [1]})
    fs.pipe_file(f"{bucket}/a.csv.gz", gzip.compress(b"x,y\n1,2\n"))
    content, plain = fs.cat_file(f"{bucket}/{name}"), f"{server.endpoint}/web/{name}"
    url = {
        "password": plain.replace("//", "//me:dummy-word@"),
        "signature": f"{plain}?Expires=1&Signature=dummy/k=v",
    }[secret]

    def serve(request):
        if not (request.authorization or request.args.get("Signature")):
            return Response(status=403)
        return Response(content).make_conditional(request, True, len(content))

    server.before = serve
    lake = dr.read(url)
    assert (xs(lake), lake.origin.paths) == ([1], (plain,))
    texts = [repr(vars(lake)), failure(lambda: dr.load(url))]
    texts.append(failure(lambda: dr.write_parquet(mixed_frame(), url)))
    for status in (404, 500):
        server.before = lambda request, status=status: Response(status=status)
        texts += [failure(lake.compute), failure(lambda: dr.read(url))]
        texts.append(failure(lambda: dr.load(url)))
    server.before = lambda r: Response(status=500) if r.method == "GET" else serve(r)
    texts.append(failure(lambda: dr.read(url)))
    assert all(plain in text and "dummy" not in text for text in texts)
    assert "dummy" not in caplog.text


def test_a_secret_that_begins_like_a_port_is_not_shown(bucket):
    with pytest.raises(dr.ParameterError, match="credentials") as caught:
        dr.read(bucket.replace("://", f"://{KEY}:7/{SECRET}@"))
    assert SECRET not in str(caught.value)
