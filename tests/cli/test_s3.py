"""s3:// as source and output, against SeaweedFS."""

# ruff: noqa: F811 (fixtures are imported)
import hashlib
import itertools
import json
import os
import shutil
import signal
import ssl
import subprocess
import threading
from datetime import datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pytest

from bench.s3_server import KEY_ID, SECRET
from support import tensors
from support.command import (
    COLOTRAIN,
    COULD_NOT,
    MEASURED,
    SANITIZED,
    WRONG_USAGE,
    assert_mentions,
    assert_verifies,
    attempt,
    command_line,
    metrics,
    mpirun,
    report,
    run,
    train,
)
from support.s3 import bucket, contents, proxy, proxy_to, server  # noqa: F401

# The tests of faults try every so many of a job's writes. 1 tries them all, in some minutes.
STRIDE = int(os.environ.get("COLOSHARD_S3_STRIDE", "11"))
MIB = 1 << 20


def start(*args, env, **options):
    words = command_line(*args, **options)
    return subprocess.Popen(words, env=os.environ | env, stderr=subprocess.PIPE, text=True)


def at_write(number, action):
    """A fault that calls `action` with that one of the requests that write."""
    count = itertools.count()
    return lambda request: request.writes and next(count) == number and action(request)


def save_matrices(path, count, rows):
    rng = np.random.default_rng(0)
    values = (rng.integers(0, 0x7C00, (rows, 1024), dtype=np.uint16) for _ in range(count))
    named = {f"w{i}": v[..., None].view(np.uint8) for i, v in enumerate(values)}
    tensors.save(Path(path), {name: tensors.Tensor("F16", v) for name, v in named.items()})


# ---- Commands ----


def test_the_server_listens_on_loopback_only(server):
    lines = subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines()
    own = [line.split()[3] for line in lines if f"pid={server.process.pid}," in line]
    assert own
    assert [address for address in own if not address.startswith("127.0.0.1:")] == []


def test_every_command_gives_what_it_gives_on_a_disk(bucket, llama):
    odd = "a b+c%20d/é&<=?#"
    bucket.upload(llama, odd)
    sources = {"llama": bucket / odd}
    jobs = [
        ("distribute", "llama", "--mesh 2x2", "shards"),
        ("reshard", "shards", "--mesh 3 --compress", "small"),
        ("merge", "small", "--max-shard-size 100KB", "merged"),
        ("convert", "merged", "--dtype fp16", "half"),
        *(("convert", "shards", f"--format {f}", f) for f in ("dcp", "deepspeed", "megatron")),
        ("merge", "dcp", "", "from-dcp"),
    ]
    for command, source, options, out in jobs:
        sources[out] = bucket / f"{odd} {out}/"
        run(command, source, options, "-o", out)
        run(command, sources[source], options, "-o", sources[out])
        bucket.assert_holds(f"{odd} {out}", out)
    assert_verifies(sources["small"])
    run("diff", sources["shards"], "llama")
    assert report("inspect", sources["half"])["tensors"] == report("inspect half")["tensors"]
    run("plan", sources["llama"], "--mesh 2 --write-layout", bucket / "layout.json")
    run("distribute llama --mesh 2 --layout", bucket / "layout.json", "-o laid-out")
    assert bucket.uploads() == []


def test_one_file_is_replaced_only_with_leave(bucket, llama):
    out = bucket / "one/model.safetensors"
    run("convert llama -o", out)
    assert_mentions(run("convert llama -o", out, code=COULD_NOT).stderr, "--overwrite")
    run("convert llama --dtype fp16 --overwrite -o", out)
    run("convert llama --dtype fp16 -o one/model.safetensors")
    bucket.assert_holds("one", "one")
    run("diff", out, "one/model.safetensors")


def test_replacing_keeps_the_users_files(bucket, llama):
    Path("llama/README.md").write_text("the model's")
    for out in "out", bucket / "out":
        run("distribute llama --mesh 3 -o", out)
    for name in "README.md", "notes/mine.txt":
        Path("out", name).parent.mkdir(exist_ok=True)
        Path("out", name).write_text("mine")
        bucket.put(f"out/{name}", b"mine")
    for out in "out", bucket / "out":
        run("convert llama --overwrite -o", out)
    assert bucket.get("out/README.md.old") == b"mine"
    bucket.assert_holds("out", "out")


def test_what_cannot_work_is_refused(bucket, llama):
    bucket.upload(llama, "llama")
    bucket.put("papers/thesis.tex", b"years of work")
    before = bucket.names()
    for out, words in [
        (bucket / "x/../llama/", "source"),
        (bucket / "papers", "not a checkpoint"),
        ("s3://no-such-bucket/out", "no such bucket"),
        ("s3:/tests/out", "pathlib"),
    ]:
        result = attempt("convert", bucket / "llama", "--overwrite -o", out)
        assert result.returncode in (COULD_NOT, WRONG_USAGE)
        assert_mentions(result.stderr, words)
    assert_mentions(run("convert llama -o s3://tests", code=COULD_NOT).stderr, "folder inside")
    assert bucket.names() == before


@pytest.mark.parametrize(
    "options",
    [
        "distribute --mesh 12 --dtype bf16",
        "distribute --mesh 2x2 --compress",
        "merge --max-shard-size 9MB",
    ],
)
def test_more_files_than_memory_has_parts_for_need_no_disk(bucket, options):
    save_matrices("big.safetensors", 8, 4000)  # 66 MB
    job = f"{options} big.safetensors --max-memory 16MiB -o"
    run(job, "out")
    # Creating a temporary file would fail.
    usage = run(job, bucket / "out", under=MEASURED, env={"TMPDIR": "/dev/null/none"})
    bucket.assert_holds("out", "out")
    assert SANITIZED or json.loads(usage.stdout)["peak"] < (16 + 64) * MIB


def test_another_trainers_format_needs_no_disk(bucket):
    config = {"model_type": "gpt2", "n_embd": 512, "n_head": 8, "n_layer": 8, "vocab_size": 999}
    Path("config.json").write_text(json.dumps(config | {"n_positions": 64}))
    run("distribute config.json --init --mesh 1 -o new")
    job = "convert new --format dcp --max-memory 16MiB -o"
    run(job, "out")
    run(job, bucket / "out", env={"TMPDIR": "/dev/null/none"})
    bucket.assert_holds("out", "out")


def test_a_source_that_differs_in_a_later_pass_is_caught(bucket, proxy):
    save_matrices("big.safetensors", 1, 12000)
    bucket.put("big.safetensors", Path("big.safetensors").read_bytes())

    def flip_a_bit(request):
        completed = any(r.command == "POST" and "uploadId" in r.path for r in proxy.seen)
        if completed and "Range" in request.headers:
            status, body, headers = request.forward()
            middle = len(body) // 2
            flipped = body[:middle] + bytes([body[middle] ^ 1]) + body[middle + 1 :]
            return request.answer(status, flipped, headers)

    proxy.fault = flip_a_bit
    job = "distribute", bucket / "big.safetensors", "--mesh 4 --max-memory 16MiB -o", bucket / "out"
    assert_mentions(attempt(*job, env=proxy.env).stderr, "read again")
    assert (bucket.names("out"), bucket.uploads()) == ([], [])


def test_listings_are_followed_to_their_end(bucket, proxy, llama):
    def ask_for_short_pages(request):
        if request.command == "GET" and "prefix=" in request.path:
            request.add_parameter("max-uploads=2" if "uploads=" in request.path else "max-keys=2")

    for name in "llama", "out":
        bucket.upload(llama, name)
    for number in range(5):
        bucket.abandon_upload(f"out/{number}")
    proxy.fault = ask_for_short_pages
    job = "--dtype fp16 --overwrite -o"
    run("convert", bucket / "llama", job, bucket / "out", env=proxy.env)
    run("convert llama", job, "out")
    bucket.assert_holds("out", "out")
    for marker in "continuation-token=", "upload-id-marker=":
        assert any(marker in request.path for request in proxy.seen)


# ---- Faults ----


@pytest.fixture
def versions(llama):
    """An old checkpoint, and the job that makes a new one, which shares some of its names."""
    run("distribute llama --mesh 3 -o old")
    job = "distribute llama --mesh 2 --dtype fp16 --overwrite -o"
    run(job, "new")
    return job


counted = {}


def count_writes(bucket, proxy, job, replaces):
    if (job, replaces) not in counted:
        if replaces:
            bucket.upload("old", "count")
        run(job, bucket / "count", env=proxy.env)
        counted[job, replaces] = sum(request.writes for request in proxy.seen)
    return counted[job, replaces]


def which_is_there(url):
    """ "old" or "new", if all of it is there and sound, or else None."""
    if (found := attempt("inspect --json", url)).returncode != 0:
        return None
    assert_verifies(url)
    name = {3: "old", 2: "new"}[json.loads(found.stdout)["mesh"]["dp"]]
    run("diff", url, name)
    return name


@pytest.mark.parametrize("replaces", [False, True])
def test_a_kill_leaves_the_old_or_the_new(bucket, proxy, versions, replaces):
    writes = count_writes(bucket, proxy, versions, replaces)
    old, new, found = contents("old"), contents("new"), []
    for number in [*range(1, writes - 1, STRIDE), writes - 1]:
        name, started = f"out{number}", threading.Event()
        if replaces:
            bucket.upload("old", name)

        def kill(request, started=started):
            started.wait()
            job.kill()
            request.forward()
            return request.cut()

        proxy.fault = at_write(number, kill)
        with start(versions, bucket / name, env=proxy.env) as job:
            started.set()
        assert job.returncode == -signal.SIGKILL
        found.append(which_is_there(bucket / name))
        # Other programs see only the plain objects, among which old and new are never mixed.
        plain = {k: v for k, v in bucket.contents(name).items() if ".coloshard-" not in k}
        assert plain.items() <= old.items() or plain.items() <= new.items()
        assert plain == old or found[-1] != "old"
        assert plain in (old, new) or "coloshard.json" not in plain
        run(versions, bucket / name)
        bucket.assert_holds(name, "new")
    before = "old" if replaces else None
    assert [state for state, _ in itertools.groupby(found)] == [before, "new"]


def test_what_a_user_adds_after_a_kill_is_not_cleared_away(bucket, proxy, versions):
    proxy.fault = lambda request: "rank-00001.json" in request.key and not job.kill()
    with start(versions, bucket / "out", env=proxy.env) as job:
        job.wait()
    inside = run("convert llama -o", bucket / "out/inside", code=COULD_NOT)  # it would be hidden
    assert_mentions(inside.stderr, "not finished")
    bucket.put("out/mine.txt", b"mine")
    run(versions.replace("--overwrite", ""), bucket / "out", code=COULD_NOT)
    assert (bucket.contents("out"), bucket.uploads()) == ({"mine.txt": b"mine"}, [])


def lose_answer(request):
    request.forward()
    return request.cut()


def cut_answer(request):
    status, body, headers = request.forward()
    return request.answer(status, body, headers, cut_at=len(body) // 2)


def fail_in_body(request):
    is_slow = request.command == "POST" or "x-amz-copy-source" in request.headers
    return request.error(200 if is_slow else 500, "InternalError")


@pytest.mark.parametrize(
    "fault", [lambda r: r.error(503, "SlowDown"), lose_answer, cut_answer, fail_in_body]
)
def test_requests_that_fail_once_are_tried_again(bucket, proxy, versions, fault):
    bucket.upload("llama", "llama")
    failed = set()

    def fail_once(request):
        # Requests are alike if only their upload's ID, or the start of their range, differs.
        kind = request.command, request.path, request.body, request.headers["Range"] is None
        return kind not in failed and (failed.add(kind) or fault(request))

    proxy.fault = fail_once
    command, options = versions.split(" llama ")
    for _ in "creates", "replaces":
        run(command, bucket / "llama", options, bucket / "out", env=proxy.env)
        bucket.assert_holds("out", "new")


def test_a_server_that_stays_down_leaves_the_old_or_the_new(bucket, proxy, versions):
    writes = count_writes(bucket, proxy, versions, True)
    for number in 5, writes // 2, writes - 12:
        name = f"out{number}"
        bucket.upload("old", name)

        def go_down(request):
            proxy.fault = lambda later: later.error(503, "SlowDown")
            return lose_answer(request)

        proxy.fault = at_write(number, go_down)
        result = attempt(versions, bucket / name, env=proxy.env | {"AWS_MAX_ATTEMPTS": "2"})
        there = which_is_there(bucket / name)
        assert there == "new" or (there == "old" and "503" in result.stderr)
        run(versions, bucket / name)
        bucket.assert_holds(name, "new")


@pytest.mark.parametrize("status", [403, 503])
def test_a_failure_is_never_taken_for_absence(bucket, proxy, llama, status):
    """Each look in turn fails for good, and the job then fails or gives the right output."""
    bucket.upload(llama, "llama")
    bucket.put("llama/additional_chat_templates/tools.jinja", b"{{ tools }}")
    job = "convert", bucket / "llama", "--dtype fp16 --overwrite -o"
    env = proxy.env | {"AWS_MAX_ATTEMPTS": "1"}
    run(*job, "expected", env=env)
    assert Path("expected/additional_chat_templates/tools.jinja").exists()
    for path in {request.path for request in proxy.seen}:
        proxy.fault = lambda request, path=path: (
            request.path == path and request.error(status, "No")
        )
        shutil.rmtree("out", ignore_errors=True)
        result = attempt(*job, "out", env=env)
        if result.returncode == 0:
            assert contents("out") == contents("expected")
        else:
            assert f"HTTP {status}" in result.stderr


def test_a_source_that_is_replaced_while_it_is_read_stops_the_job(bucket, proxy):
    save_matrices("a.safetensors", 1, 200)
    data = Path("a.safetensors").read_bytes()
    bucket.put("a.safetensors", data)

    def replace(request):
        if not request.headers.get("Range", "bytes=0-").startswith("bytes=0-"):
            bucket.put("a.safetensors", data[:-1] + bytes([data[-1] ^ 1]))

    proxy.fault = replace
    result = attempt("convert", bucket / "a.safetensors", "-o b.safetensors", env=proxy.env)
    assert_mentions(result.stderr, "changed while being read")
    assert not Path("b.safetensors").exists()


def hold_at(proxy, number, among=lambda _: True, then=lambda _: False):
    """Holds up one write, and gives the events that say so and that let it go."""
    held, released = threading.Event(), threading.Event()
    hold = at_write(number, lambda request: held.set() or not released.wait(60) or then(request))
    proxy.fault = lambda request: among(request) and hold(request)
    return held, released


def age_leases(request):
    if not request.key.endswith("-job"):
        return False
    status, body, headers = request.forward()
    return request.answer(status, body, headers | {"Last-Modified": "Mon, 01 Jan 2024 00:00:00"})


@pytest.fixture
def overtake(proxy, server):
    """Stalls one job where `hold` says, while a second finds its lease old and takes over."""

    def both(first_job, second_job, out, hold, fault=age_leases):
        held, released = hold
        ageing.fault = fault
        with start(first_job, out, env=proxy.env) as first:
            assert held.wait(60)
            first.send_signal(signal.SIGSTOP)
            second = attempt(second_job, out, env=ageing.env)
            first.send_signal(signal.SIGCONT)
            released.set()
        assert second.returncode == 0, second.stderr

    with proxy_to(server.port) as ageing:
        yield both


def test_a_second_writer_is_refused_while_the_first_lives(bucket, proxy, versions):
    held, released = hold_at(proxy, 5)
    with start(versions, bucket / "out", env=proxy.env) as first:
        assert held.wait(60)
        second = attempt("distribute llama --mesh 3 --overwrite -o", bucket / "out")
        released.set()
    assert (first.returncode, second.returncode) == (0, COULD_NOT)
    assert_mentions(second.stderr, "another job")
    bucket.assert_holds("out", "new")


SECOND = "distribute llama --mesh 2 --dtype bf16 --overwrite -o"


@pytest.mark.parametrize("replaces", [False, True])
def test_a_writer_that_was_taken_for_dead_does_no_harm(bucket, proxy, overtake, versions, replaces):
    writes = count_writes(bucket, proxy, versions, replaces)
    run(SECOND, "second")
    for number in range(2, writes, STRIDE):
        name = f"out{number}"
        if replaces:
            bucket.upload("old", name)
        overtake(versions, SECOND, bucket / name, hold_at(proxy, number))
        bucket.assert_holds(name, "second")


def test_a_deletion_is_not_tried_again_after_the_lease_is_lost(bucket, proxy, overtake, versions):
    """The second job writes the old files again, so they have the ETags that the first expects."""
    again = "distribute llama --mesh 3 --overwrite -o"
    run(again, bucket / "out")
    hold = hold_at(proxy, 0, lambda r: r.command == "DELETE", lambda r: r.error(503, "SlowDown"))
    overtake(versions, again, bucket / "out", hold)
    bucket.assert_holds("out", "old")


def test_a_late_copy_does_no_harm_where_uploads_are_not_listed(bucket, proxy, overtake, versions):
    """So it is with MinIO, where the second job therefore cannot abort those of the first."""

    def as_minio(request):
        if request.command == "GET" and "uploads=" in request.path:
            return request.answer(200, b"<ListMultipartUploadsResult/>")
        return age_leases(request)

    bucket.upload("old", "out")
    run(SECOND, "second")
    hold = hold_at(proxy, 0, lambda r: "/out/coloshard.json?uploadId" in r.path)
    overtake(versions, SECOND, bucket / "out", hold, as_minio)
    assert bucket.contents("out") == contents("second")


def test_a_policy_that_would_stop_the_job_at_its_end_stops_it_at_once(bucket, proxy, llama):
    proxy.fault = lambda r: "&uploads=" in r.path and r.error(403, "AccessDenied")
    result = run("convert llama -o", bucket / "out", env=proxy.env, code=COULD_NOT)
    assert "s3:ListBucketMultipartUploads" in result.stderr
    assert not any(request.writes for request in proxy.seen)


# ---- Settings and secrets ----


def test_signatures_are_botocores(bucket, proxy, llama):
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    for _ in "creates", "replaces":
        run("convert llama --overwrite -o", bucket / "a b+c%41/é~*", env=proxy.env)
    token = {"AWS_SESSION_TOKEN": "to/ken+=", "AWS_REGION": "eu-west-3", "AWS_MAX_ATTEMPTS": "1"}
    attempt("inspect", bucket / "x", env=proxy.env | token)
    assert proxy.seen[-1].headers["x-amz-security-token"] == "to/ken+="
    for request in proxy.seen:
        fields = dict(f.split("=") for f in request.headers["authorization"][17:].split(", "))
        signed = {name: request.headers[name] for name in fields["SignedHeaders"].split(";")}
        assert {name for name in request.headers if name.startswith("x-amz-")} <= set(signed)
        assert signed["x-amz-content-sha256"] == hashlib.sha256(request.body).hexdigest()
        theirs = AWSRequest(request.command, proxy.url + request.path, signed)
        theirs.context["timestamp"] = signed["x-amz-date"]
        region = "eu-west-3" if "x-amz-security-token" in signed else "us-east-1"
        auth = S3SigV4Auth(Credentials(KEY_ID, SECRET), "s3", region)
        statement = auth.string_to_sign(theirs, auth.canonical_request(theirs))
        assert fields["Signature"] == auth.signature(statement, theirs)


def test_profiles_and_credential_process(bucket, server, llama, monkeypatch):
    bucket.upload(llama, "llama")
    soon = datetime.now(timezone(timedelta(hours=-5))) + timedelta(hours=1)
    for name, expiry in ("fresh", soon.isoformat()), ("stale", "2020-01-01T00:00:00Z"):
        keys = {"Version": 1, "AccessKeyId": KEY_ID, "SecretAccessKey": SECRET}
        Path(f"{name}.json").write_text(json.dumps(keys | {"Expiration": expiry}))
    Path("credentials").write_text(
        f"# mine\r\n[plain]\r\naws_access_key_id = {KEY_ID}\r\naws_secret_access_key={SECRET}\r\n"
    )
    Path("config").write_text(
        "[profile plain]\ns3 =\n  region = not this\nregion = eu-west-1\n"
        "[profile fresh]\ncredential_process = sh -c 'echo >>fresh.calls; cat fresh.json'\n"
        "[profile stale]\ncredential_process = sh -c 'echo >>stale.calls; cat stale.json'\n"
        "[profile role]\nrole_arn = arn:aws:iam::1:role/r\n"
    )
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
        monkeypatch.delenv(name)
    env = {"AWS_CONFIG_FILE": "config", "AWS_SHARED_CREDENTIALS_FILE": "credentials"}
    for profile in "plain", "fresh", "stale":
        run("verify", bucket / "llama", env=env | {"AWS_PROFILE": profile})
    assert len(Path("fresh.calls").read_text()) == 1 < len(Path("stale.calls").read_text())
    for profile, words in ("role", "credential_process"), ("typo", "typo"), ("", "no AWS cred"):
        result = attempt("inspect", bucket / "llama", env=env | {"AWS_PROFILE": profile})
        assert_mentions(result.stderr, words.lower())


def test_secrets_reach_no_message_and_no_other_host(bucket, proxy, server):
    env = proxy.env | {"AWS_SESSION_TOKEN": "the-session-token", "AWS_MAX_ATTEMPTS": "2"}
    with proxy_to(server.port) as other:
        for fault in (
            lambda r: r.error(307, "TemporaryRedirect", Location=other.url + r.path),
            lambda r: r.error(301, "Moved", **{"x-amz-bucket-region": other.url[7:] + "/"}),
            lambda r: r.answer(403, f"<Error><Message>{r.headers}</Message></Error>".encode()),
        ):
            proxy.fault = fault
            result = run("inspect --json", bucket / "x", env=env, code=COULD_NOT)
            said = result.stdout + result.stderr
            assert "HTTP" in said
            assert not any(secret in said for secret in (SECRET, "the-session-token", "Signature"))
        assert other.seen == []


def certified_as(name):
    """A server's TLS context, whose certificate is its own authority, and is left in ca.pem."""
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem"
    subject = f"-subj /CN=tests -addext subjectAltName={name}"
    run("req -x509", key, subject, "-out ca.pem", program="openssl")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("ca.pem", "key.pem")
    return tls


def test_https_takes_the_ca_bundle_and_checks_the_name(bucket, server, llama):
    trust = {"AWS_CA_BUNDLE": "ca.pem"}
    for name, env in ("DNS:other.invalid", trust), ("IP:127.0.0.1", {}):
        with proxy_to(server.port, certified_as(name)) as secure:
            result = run("inspect", bucket / "x", env=secure.env | env, code=COULD_NOT)
            assert_mentions(result.stderr, "certificate")
            assert secure.seen == []
    with proxy_to(server.port, certified_as("IP:127.0.0.1")) as secure:
        run("convert llama -o", bucket / "out", env=secure.env | trust)
        run("diff llama", bucket / "out", env=secure.env | trust)


def test_a_bucket_in_another_region_is_found(bucket, proxy, llama):
    bucket.upload(llama, "llama")
    proxy.fault = lambda r: (
        "/eu-north-1/" not in r.headers["authorization"]
        and r.error(301, "PermanentRedirect", **{"x-amz-bucket-region": "eu-north-1"})
    )
    run("verify", bucket / "llama", env=proxy.env)
    assert sum("/us-east-1/" in request.headers["authorization"] for request in proxy.seen) == 1


# ---- Ranks, training and Python ----


@pytest.mark.mpi
def test_ranks_write_one_checkpoint(bucket, versions):
    bucket.upload("llama", "llama")
    for options in "--mesh 3", "--mesh 2 --dtype fp16":
        job = "distribute", bucket / "llama", options, "--device cpu --overwrite -o", bucket / "out"
        run(*job, under=mpirun(options.split()[1]))
    bucket.assert_holds("out", "new")


@pytest.mark.mpi
def test_a_run_lives_in_a_bucket(bucket, proxy, job):
    job += " --steps 6 --save-every 1 --keep-last 2 --global-batch 4 --resume auto"
    train(job)
    bucket.upload("gpt2", "gpt2")
    bucket.put("tokens.bin", Path("tokens.bin").read_bytes())
    remote = [job, f"--model {bucket / 'gpt2'} --data {bucket / 'tokens.bin'}"]
    remote.append(f"--out {bucket / 'run'}")
    Path("tmp").mkdir()
    env = {"TMPDIR": str(Path("tmp").resolve())}

    def kill(request):
        return "step-4/rank-00000.json" in request.key and not first.kill() and request.cut()

    proxy.fault = kill
    with start(*remote, env=proxy.env, program=COLOTRAIN) as first:
        first.wait()
    assert first.returncode == -signal.SIGKILL

    # A run that cannot be listed is not one without steps.
    proxy.fault = lambda request: "run%2F&" in request.path + "&" and request.error(403, "No")
    result = attempt(*remote, env=proxy.env, program=COLOTRAIN)
    assert "HTTP 403" in result.stderr

    assert "step-3" in (result := train(*remote, "--mesh 2", env=env)).stdout + result.stderr
    tops = {name.split("/")[0] for name in bucket.names("run")}
    assert tops == {"step-5", "step-6", "metrics.jsonl", "loss.svg", "tensorboard"}
    assert not any(".coloshard" in name for name in bucket.names()) and bucket.uploads() == []
    assert list(Path("tmp").glob("colotrain-*")) == []
    lines = [json.loads(line) for line in bucket.get("run/metrics.jsonl").splitlines()]
    expected = [line["loss"] for line in metrics("run")]
    assert [line["loss"] for line in lines] == pytest.approx(expected, rel=1e-5)
    run("merge", bucket / "run", "-o merged")


@pytest.mark.skipif(SANITIZED, reason="Python cannot load a sanitized library")
def test_python_saves_and_loads(bucket, llama):
    import torch
    import transformers

    import coloshard

    model, out = transformers.AutoModelForCausalLM.from_pretrained(llama), str(bucket / "saved")
    coloshard.save(model, out, step=3)
    assert_verifies(bucket / "saved")
    with torch.device("meta"):
        loaded = transformers.AutoModelForCausalLM.from_config(model.config)
    coloshard.materialize(loaded, out)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
