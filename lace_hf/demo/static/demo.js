"use strict";

const SEEK_SECONDS = 2;
const SHORTEST_VIEW_SECONDS = 0.5;
const PIXELS_PER_FRAME = 3;
const LAYER_PIXELS = 7;
const MOST_LAYERS_PIXELS = 96;
const SHADES = [[8, 6, 28], [84, 20, 120], [190, 58, 112], [250, 142, 84], [252, 248, 190]];
const DURATIONS = [[96, 150, 200], [70, 178, 150], [240, 190, 70], [232, 120, 50]];

const byId = (id) => document.getElementById(id);
const content = JSON.parse(byId("content").textContent);
const versions = content.versions.map(addVersion);
const palette = Array.from({ length: 256 }, (_, shade) => colour(SHADES, shade / 255));
// The pictures show `span` seconds from `start`.
const view = { start: 0, span: byId("spectrogram").clientWidth / PIXELS_PER_FRAME / content.frameRate };
let current = versions[0];

function bytesOf(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return bytes;
}

function colour(stops, fraction) {
  const place = Math.min(fraction, 0.9999) * (stops.length - 1);
  const [low, high] = stops.slice(Math.floor(place));
  return low.map((value, channel) => Math.round(value + (place % 1) * (high[channel] - value)));
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const clock = (seconds) => `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;

function describeRecording() {
  document.title = `${content.name} with LACE`;
  byId("name").textContent = content.name;
  byId("about").textContent =
    `${content.seconds.toFixed(1)} seconds, in mono at ${content.samplingRate / 1000} kHz, coded by ${content.model}.`;
  byId("cut").hidden = !content.isCut;
  byId("cut").textContent = `The recording is longer. This page has its first ${(content.seconds / 60).toFixed(0)} minutes.`;
  byId("tags").hidden = !content.tags.length;
  for (const tag of content.tags) {
    const cells = ["dt", "dd"].map((name) => document.createElement(name));
    cells.forEach((cell, index) => (cell.textContent = tag[index]));
    byId("tags").querySelector("dl").append(...cells);
  }
}

function addVersion({ name, note, bytes, flac, spectrogram, layers }) {
  const section = byId("version").content.firstElementChild.cloneNode(true);
  const audio = new Audio(URL.createObjectURL(new Blob([bytesOf(flac)], { type: "audio/flac" })));
  const [radio, canvas] = section.querySelectorAll("input, canvas");
  const version = { name, layers, audio, radio, canvas, shades: bytesOf(spectrogram) };

  const tokens = layers.reduce((count, layer) => count + layer.length, 0) / content.seconds;
  const size = `${bytes.toLocaleString("en")} bytes`;
  section.querySelector("b").textContent = name;
  section.querySelector(".note").textContent = note;
  section.querySelector(".cost").textContent = layers.length ? `${tokens.toFixed(0)} tokens a second, ${size}` : size;
  canvas.parentElement.hidden = !layers.length;
  canvas.style.height = `${Math.min(layers.length * LAYER_PIXELS, MOST_LAYERS_PIXELS)}px`;
  canvas.setAttribute("aria-label", `The segments of ${name}, in ${layers.length} layers`);

  radio.onchange = () => choose(version);
  canvas.parentElement.onclick = (event) => {
    choose(version);
    seekToClick(event);
  };
  audio.onplay = audio.onpause = follow;
  audio.onerror = () => {
    byId("failure").hidden = false;
    byId("failure").textContent = "This browser cannot play the page's sound, which is FLAC.";
  };
  section.append(audio);
  byId("versions").append(section);
  return version;
}

function play() {
  // A pause that comes before the sound has started rejects the promise.
  current.audio.play().catch(() => {});
}

function togglePlay() {
  if (current.audio.paused) play();
  else current.audio.pause();
}

function choose(version) {
  const before = current.audio;
  current = version;
  version.radio.checked = true;
  if (version.audio !== before) {
    version.audio.currentTime = before.currentTime;
    if (!before.paused) play();
    before.pause();
  }
  drawSpectrogram();
}

function seek(seconds) {
  current.audio.currentTime = clamp(seconds, 0, content.seconds);
  showPlace();
}

function seekToClick(event) {
  const box = event.currentTarget.getBoundingClientRect();
  seek(view.start + (view.span * (event.clientX - box.left)) / box.width);
}

function zoom(factor) {
  view.span = Math.min(Math.max(view.span * factor, SHORTEST_VIEW_SECONDS), content.seconds);
  showFrom(current.audio.currentTime - view.span / 2);
  showPlace();
}

function showFrom(seconds) {
  view.start = clamp(seconds, 0, content.seconds - view.span);
  drawSpectrogram();
  versions.filter((version) => version.layers.length).forEach(drawSegments);
}

// The pictures turn like pages, as pictures that scroll are hard to read.
function showPlace() {
  const seconds = Math.min(current.audio.currentTime, content.seconds);
  if (seconds < view.start || seconds > view.start + view.span) showFrom(seconds - view.span / 20);
  document.body.style.setProperty("--playhead", `${(100 * (seconds - view.start)) / view.span}%`);
  byId("place").value = seconds;
  byId("place").setAttribute("aria-valuetext", `${clock(seconds)} of ${clock(content.seconds)}`);
  byId("time").textContent = clock(seconds);
}

let nextFrame = 0;
function follow() {
  cancelAnimationFrame(nextFrame);
  byId("play").textContent = current.audio.paused ? "Play" : "Pause";
  showPlace();
  if (!current.audio.paused) nextFrame = requestAnimationFrame(follow);
}

function drawSpectrogram() {
  const canvas = byId("spectrogram");
  const { bands, seconds } = content;
  const spectra = current.shades.length / bands;
  canvas.width = Math.max(canvas.clientWidth, 1);
  canvas.height = bands;
  canvas.setAttribute("aria-label", `The spectrogram of ${current.name}`);
  const image = new ImageData(canvas.width, bands);
  const spectrumAt = (x) => Math.round(((spectra - 1) * (view.start + (view.span * x) / canvas.width)) / seconds);
  for (let x = 0; x < canvas.width; x++) {
    const first = spectrumAt(x);
    const last = Math.max(spectrumAt(x + 1) - 1, first);
    for (let band = 0; band < bands; band++) {
      // Where a pixel covers several spectra, the loudest shows, so that no short sound is lost.
      let shade = 0;
      for (let at = first; at <= last; at++) shade = Math.max(shade, current.shades[at * bands + band]);
      image.data.set([...palette[shade], 255], 4 * ((bands - 1 - band) * canvas.width + x));
    }
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
}

function drawSegments({ canvas, layers }) {
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const context = canvas.getContext("2d");
  const frameWidth = canvas.width / view.span / content.frameRate;
  const height = canvas.height / layers.length;
  const gap = frameWidth >= 2.5 ? 1 : 0;
  layers.forEach((durations, layer) => {
    let x = -view.start * content.frameRate * frameWidth;
    for (const frames of durations) {
      const [left, right] = [Math.round(x), Math.round(x + frames * frameWidth)];
      x += frames * frameWidth;
      if (right <= 0 || left >= canvas.width || right === left) continue;
      context.fillStyle = `rgb(${colour(DURATIONS, Math.log2(frames) / 4)})`;
      context.fillRect(left, Math.round(layer * height), right - left - gap, Math.round(height) - 1);
    }
  });
}

function actionOf({ key, target }) {
  const turnTo = (index) => () => {
    choose(versions.at(index % versions.length));
    current.radio.focus();
  };
  if (versions[key - 1]) return turnTo(key - 1);
  return {
    " ": target.matches("button, summary") ? null : togglePlay,
    ArrowUp: turnTo(versions.indexOf(current) - 1),
    ArrowDown: turnTo(versions.indexOf(current) + 1),
    ArrowLeft: () => seek(current.audio.currentTime - SEEK_SECONDS),
    ArrowRight: () => seek(current.audio.currentTime + SEEK_SECONDS),
    "+": () => zoom(1 / 2),
    "=": () => zoom(1 / 2),
    "-": () => zoom(2),
  }[key];
}

document.onkeydown = (event) => {
  const action = !(event.ctrlKey || event.metaKey || event.altKey) && actionOf(event);
  if (!action) return;
  event.preventDefault();
  action();
};
byId("play").onclick = togglePlay;
byId("place").max = content.seconds;
byId("place").oninput = (event) => seek(event.target.valueAsNumber);
byId("zoom-in").onclick = () => zoom(1 / 2);
byId("zoom-out").onclick = () => zoom(2);
byId("spectrogram").parentElement.onclick = seekToClick;
window.onresize = () => zoom(1);
describeRecording();
current.radio.checked = true;
zoom(1);
