import re

import pytest
from playwright.sync_api import expect

from tests.server.api.http.web import KEYED, OPS, SHOP, connect, picture, submit, wait_for_state
from tests.support.browser import open_page

HTML = """<img src=x onerror="document.title='run'"><script>document.title='run'</script>&amp;"""


@pytest.fixture(scope="module")
def first_page():
    with open_page() as page:
        yield page


@pytest.fixture
def page(first_page):
    with first_page.context.new_page() as page:
        yield page


def generate(page, prompt="p", model="quick"):
    page.get_by_label("Model").select_option(model)
    page.get_by_label("Prompt", exact=True).fill(prompt)
    page.get_by_role("button", name="Generate").click()


def test_keyboard_alone_makes_an_image_and_html_stays_text(page, keyless, web):
    asked, complaints = [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(keyless.http_url)
    expect(page.get_by_label("Prompt", exact=True)).to_be_focused()
    page.keyboard.insert_text(HTML)
    page.keyboard.press("Enter")

    expect(page.locator("#pictures a[download] img")).to_have_attribute("alt", HTML)
    expect(page.locator("#job-prompt")).to_have_text(HTML)
    expect(page.locator("#legend")).to_contain_text("denoising")
    expect(page.locator("#recent img")).to_have_count(1)
    with page.expect_download() as download:
        page.locator("#pictures a").press("Enter")
    assert picture(download.value.path().read_bytes()).size == (16, 16)
    assert (page.title(), complaints) == ("denoised", [])
    assert all(re.match(f"data:|(blob:)?{keyless.http_url}/", url) for url in asked)


def test_position_progress_previews_reload_and_cancel(page, keyless, web):
    ahead = submit(web, model="slow")
    wait_for_state(web, ahead, "RUNNING")
    page.goto(keyless.http_url)
    generate(page, model="slow")

    expect(page.locator("#detail")).to_contain_text("Next in the queue")
    expect(page.locator("#devices .batch li")).to_contain_text("/500")
    web.post(f"{ahead}/cancel")
    expect(page.locator("#detail")).to_contain_text(re.compile(r"Step [1-9]\d* of 500"))
    web.patch(f"/v1/jobs/{web.get('/v1/jobs').json()['jobs'][0]['id']}", json={"preview_every": 1})
    page.reload()
    expect(page.get_by_alt_text("Preview at step")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator("#state")).to_have_text("cancelled")


def test_refusal_and_failure_are_explained_at_phone_width(page, keyless, web):
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(keyless.http_url)
    page.get_by_label("Width").fill("500")
    generate(page, "[oom]" + "w" * 200)

    expect(page.locator("#form-error")).to_contain_text("use 496 or 504")
    expect(page.get_by_label("Width")).to_be_focused()
    page.get_by_label("Width").fill("496")
    page.keyboard.press("Enter")
    expect(page.locator("#job-error")).to_contain_text("does not fit")
    expect(page.locator("#server")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_key_is_asked_for_and_only_an_admin_sees_the_devices(page, keyed):
    def sign_in(key):
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")

    page.goto(keyed.http_url)
    sign_in("wrong")
    expect(page.locator("#key-error")).to_contain_text("not one of this server's")
    sign_in(SHOP)
    generate(page, model="fake")
    expect(page.locator("#pictures a[download] img")).to_be_visible()
    expect(page.locator("#link")).to_have_text("Connected")
    expect(page.locator("#server")).to_be_hidden()

    page.get_by_role("button", name="Forget key").click()
    sign_in(OPS)
    expect(page.locator("#devices")).to_contain_text("cpu")
    expect(page.locator("#queues")).to_contain_text("premium")


def test_apps_page_follows_a_job_with_a_token_once_its_origin_is_listed(page, serve, keyless):
    server, _ = serve(config=KEYED)
    shop = connect(server, SHOP)
    events_url = shop.post(f"{submit(shop)}/token").json()["events_url"]
    follow = """([server, path]) => new Promise((done) => {
        const events = new EventSource(server + path);
        events.onerror = () => events.readyState === events.CLOSED && done("blocked");
        events.addEventListener("finished", ({ data }) => {
            events.close();
            const picture = new Image();
            picture.src = server + JSON.parse(data).finished.images[0].url;
            done(picture.decode().then(() => picture.naturalWidth));
        });
    })"""
    page.goto(f"{keyless.http_url}/healthz")  # any page of another origin will do

    assert page.evaluate(follow, [server.http_url, events_url]) == "blocked"
    server.reread(f'http.cors_origins = ["{keyless.http_url}"]{KEYED}')
    assert page.evaluate(follow, [server.http_url, events_url]) == 16


def test_job_is_followed_across_a_restart(page, serve):
    server, _ = serve("fake:step=0.02")
    page.goto(server.http_url)
    page.get_by_label("Steps", exact=True).fill("500")
    generate(page, model="fake")
    expect(page.locator("#state")).to_have_text("running")
    server.kill()
    expect(page.locator("#detail")).to_contain_text("Reconnecting")
    server.start()

    expect(page.locator("#detail")).to_contain_text(re.compile(r"Step [1-9]"))
