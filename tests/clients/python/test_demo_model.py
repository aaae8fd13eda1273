import subprocess
import sys

import PIL.Image

from denoised import Client, events
from tests.support.server import Server

PROMPT = "a red circle on blue"


def test_client_and_command_line_get_the_same_picture_from_a_real_model(tmp_path):
    with Server(tmp_path, "demo") as server, Client(server.url) as client:
        with client.stream(PROMPT, seed=1, steps=4, preview_every=1) as stream:
            kinds = {type(event) for event in stream}
        assert {events.Progress, events.Preview, events.ImageReady} <= kinds
        picture = stream.result().image.to_pil()

        file = tmp_path / "circle.png"
        command = [sys.executable, "-m", "denoised", "generate", PROMPT, "--seed=1", "--steps=4"]
        subprocess.run([*command, "-o", file, "--url", server.url], check=True)
        assert PIL.Image.open(file).tobytes() == picture.tobytes()

        redrawn = client.generate(PROMPT, init_image=picture, steps=4, strength=0.5)
        assert (redrawn.progress.total_steps, redrawn.image.to_pil().size) == (2, (64, 64))
