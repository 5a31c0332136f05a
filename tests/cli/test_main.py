import trilith


def test_the_version(command):
    assert command("--version") == (0, f"trilith {trilith.__version__}\n", [])


def test_the_help_has_each_command_s_summary_whole(command):
    run = command("--help")
    summaries = run.output.partition("Commands:")[2].strip().splitlines()
    assert [line.split()[0] for line in summaries] == [
        "cholesky",
        "solve",
        "check",
        "compile",
        "bench",
        "run",
        "serve",
        "calibrate",
        "verify",
    ]
    assert not any(line.endswith("...") for line in summaries)
