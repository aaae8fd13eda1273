"""`make demo`: starts a server on the demo model, draws one picture through it, and stops it."""

import re
import subprocess
import sys
import tempfile
import threading

PROMPT = "a red circle on blue"
OUTPUT = "demo.png"


def main() -> int:
    denoised = [sys.executable, "-m", "denoised"]
    any_port = ["--listen", "127.0.0.1:0", "--http-listen", "off"]
    with (
        tempfile.TemporaryDirectory() as data_dir,
        subprocess.Popen(
            [*denoised, "serve", "demo", *any_port, "--data-dir", data_dir],
            stderr=subprocess.PIPE,
            text=True,
        ) as server,
    ):
        assert server.stderr
        try:
            for line in server.stderr:
                print(line, end="", file=sys.stderr)
                if ready := re.search(r"serving on (\S+)", line):
                    threading.Thread(target=server.stderr.read, daemon=True).start()
                    generate = ["generate", PROMPT, "-o", OUTPUT, "--url", ready[1]]
                    return subprocess.call([*denoised, *generate])
            return 1
        finally:
            server.terminate()
            server.wait()


if __name__ == "__main__":
    sys.exit(main())
