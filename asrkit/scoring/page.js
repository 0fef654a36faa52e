// Filters, sorts and plays the entries that pages.py packs into the page. Only the first matches are drawn, and more
// follow as the reader nears their end.
const form = document.forms[0];
const list = document.querySelector("main");
const more = document.querySelector("#more");
const player = document.querySelector("audio");
const batch = list.children.length;
const value = name => form.elements[name]?.value ?? "";
const fold = text => text.normalize("NFC").toLowerCase().replaceAll("’", "'").replace(/[^\S\n]+/g, " ");
const readable = address => { try { return decodeURIComponent(address) } catch { return address } };
let entries = [], matches = [], playing = null, opened = null, timer = 0;

async function unpack() {
  const bytes = await fetch(`data:;base64,${document.querySelector("#entries").content.textContent}`);
  return new Response(bytes.body.pipeThrough(new DecompressionStream("deflate"))).json();
}

function drawMore() {
  for (const entry of matches.slice(list.children.length, list.children.length + batch)) {
    entry.element ??= document.createRange().createContextualFragment(entry.html).firstChild;
    list.append(entry.element);
  }
  more.hidden = list.children.length === matches.length;
}

function arrange() {
  const [key, sign] = value("order").split(" ");
  const [speaker, status, errors, confidence] = ["speaker", "status", "errors", "confidence"].map(value);
  const sought = fold(value("search"));
  matches = entries.filter(entry =>
    (!speaker || speaker === entry.speaker)
    && (!status || status === entry.status || status === entry.group)
    && (!errors || entry.errors >= +errors)
    && (!confidence || entry.confidence <= +confidence)
    && (!sought || value("search").trim() === entry.id || (entry.folded ??= ` ${fold(entry.text)} `).includes(sought)));
  const alphabet = new Intl.Collator();
  if (key === "speaker") matches.sort((a, b) => alphabet.compare(a.speaker, b.speaker));
  else if (key) matches.sort((a, b) => sign * (a[key] - b[key]));
  list.replaceChildren();
  drawMore();
  if (playing && !playing.isConnected) stop();
  form.elements.shown.value = `${matches.length.toLocaleString("en")} of ${entries.length.toLocaleString("en")}`;
}

function stop(label = "Play") {
  clearInterval(timer);
  player.pause();
  if (playing) playing.textContent = label;
  playing = null;
}

// Resolves to whether the player could open the address.
const load = address => new Promise(resolve => {
  player.onloadedmetadata = () => resolve(true);
  player.onerror = () => resolve(false);
  player.src = address;
});

// Resolves to whether the button's file is open, from the first of its addresses that works.
async function open(button) {
  const {copy, src, path} = button.dataset;
  if (opened === src && !player.error) return true;
  opened = null;
  URL.revokeObjectURL(player.src);
  let found = false;
  for (const address of [copy, src, path]) found ||= address && playing === button && await load(address);
  // A server without range requests cannot seek, so the file is fetched whole.
  if (found && !(player.seekable.length && player.seekable.end(0) > 0)) {
    const whole = await fetch(player.src).then(response => response.blob()).catch(() => null);
    found = whole && playing === button && await load(URL.createObjectURL(whole));
  }
  if (found) opened = src;
  return found;
}

list.addEventListener("click", async ({target}) => {
  if (!target.dataset.src) return;
  const wasPlaying = playing === target;
  stop();
  if (wasPlaying) return;
  playing = target;
  target.textContent = "Stop";
  const found = await open(target);
  if (playing !== target) return;
  if (!found) {
    const places = new Set([new URL(target.dataset.src, location).href, target.dataset.path]);
    return stop(`The file is not at ${[...places].map(readable).join(" or ")}, or this browser cannot play it`);
  }
  player.currentTime = +target.dataset.start;
  player.play().catch(() => {});
  clearInterval(timer);
  timer = setInterval(() => {
    if (player.error) stop("This browser cannot play this part of the file");
    else if (player.ended || player.currentTime >= +target.dataset.end) stop();
  }, 10);
});

form.addEventListener("submit", event => event.preventDefault());
new ResizeObserver(() => document.documentElement.style.setProperty("--bar-height", `${form.offsetHeight}px`))
  .observe(form);

// After Back, the browser fills the form in again without an input event, and has done so by pageshow.
Promise.all([unpack(), new Promise(resolve => addEventListener("pageshow", resolve))]).then(([unpacked]) => {
  entries = unpacked;
  arrange();
  form.addEventListener("input", () => {
    arrange();
    scrollBy(0, Math.min(0, list.getBoundingClientRect().top - form.offsetHeight));
  });
  more.addEventListener("click", drawMore);
  new IntersectionObserver(seen => seen.at(-1).isIntersecting && drawMore(), {rootMargin: "100%"}).observe(more);
});
