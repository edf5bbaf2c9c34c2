"use strict";

// test.js defines TEST: its `id`, its `scales`, and `clips`, which gives each clip's `reference` and the `seconds`
// that must be heard before it can be rated. sessions.js keeps the raters' progress.

const SCALES = {
  mos: {
    title: "Naturalness",
    briefing:
      "You will hear one clip at a time. Rate how natural it sounds: how much like a good recording of a real " +
      "person. Do not judge what is said, or whether you like the voice.",
    question: "How natural does this speech sound?",
    labels: ["Bad", "Poor", "Fair", "Good", "Excellent"],
  },
  smos: {
    title: "Speaker similarity",
    briefing:
      "You will hear a reference, and then a clip. Rate how much the clip's voice is like that of the reference. " +
      "Do not judge the words, or the quality of the sound.",
    question: "How similar are the two voices?",
    labels: ["Not at all similar", "Slightly similar", "Moderately similar", "Very similar", "The same voice"],
    hasReference: true,
  },
};
const SHOW_SCORE_MS = 250;
const DOUBLE_CLICK_MS = 500;
const DOUBLE_CLICK_PIXELS = 24;

const $ = (id) => document.getElementById(id);
const clips = Object.keys(TEST.clips);
const scoreButtons = [...$("scores").children];

/** The session of whoever is rating in this tab. The page never guesses: it is null until they have said. */
let session = null;

const currentTrial = () => session?.trials[session.position];
const hasReference = (trial) => Boolean(SCALES[trial.scale].hasReference);
const raterName = ({ name, rater }) => name || `rater ${rater.slice(0, 4)}`;
const scoreCount = (session) => `${rated(session).length} of ${session.trials.length} scores`;

function store() {
  storeSession(session);
  showStatus();
}

// ---- Playing ----

// One element plays everything: once a tap has started it, phones let it go on to the next clip.
const audio = new Audio();
const heard = new Set();
let player = null;

function play(button, clip) {
  stop();
  player = button;
  button.classList.add("playing");
  $("unplayable").hidden = true;
  audio.src = `audio/${clip}.wav`;
  audio.play().catch((error) => {
    if (error.name === "NotAllowedError") stop();
  });
}

function stop() {
  audio.pause();
  player?.classList.remove("playing");
  player?.style.removeProperty("--played");
  player = null;
}

const playClip = () => play($("play-clip"), currentTrial().clip);
const playReference = () => play($("play-reference"), TEST.clips[currentTrial().clip].reference);

audio.addEventListener("timeupdate", () => {
  if (!player || !audio.duration) return;
  player.style.setProperty("--played", `${(100 * audio.currentTime) / audio.duration}%`);
  if (player === $("play-clip") && audio.currentTime >= TEST.clips[currentTrial().clip].seconds) markHeard(player);
});

audio.addEventListener("ended", () => {
  const finished = player;
  stop();
  if (!finished || finished === $("play-example")) return;
  markHeard(finished);
  if (finished === $("play-reference") && !heard.has($("play-clip"))) playClip();
});

audio.addEventListener("error", () => {
  stop();
  $("unplayable").hidden = false;
});

function markHeard(button) {
  if (heard.has(button)) return;
  heard.add(button);
  showScores();
}

/** The player that must be heard before the trial can be rated, if any. */
function unheard(trial) {
  const needed = hasReference(trial) ? [$("play-reference"), $("play-clip")] : [$("play-clip")];
  return trial.score === null ? needed.find((button) => !heard.has(button)) : undefined;
}

// ---- Screens ----

let advancing = null;

function show({ autoplay = false } = {}) {
  stop();
  heard.clear();
  clearTimeout(advancing);
  advancing = null;
  if (session) $("begin").reset();
  const trial = currentTrial();
  if (!session) {
    showSessions();
    showScreen("welcome", "play-example");
  } else if (!trial) {
    showScreen("end", "save");
  } else if (!session.briefed.includes(trial.scale)) {
    showBriefing(trial.scale);
  } else {
    showTrial(trial);
    if (autoplay) unheard(trial)?.click();
  }
}

function showScreen(id, focus) {
  for (const section of document.querySelectorAll("section")) section.hidden = section.id !== id;
  showStatus();
  $(focus).focus({ preventScroll: true });
  scrollTo(0, 0);
}

/** What stands around every screen: whose ratings these are, and whether they are safe. */
function showStatus() {
  $("unstored").hidden = storageWorks;
  $("who").hidden = $("saved").hidden = !session;
  if (!session) return;
  $("rater").textContent = raterName(session);
  $("restart").disabled = !isSaved(session);
  const lastSave = session.saves.at(-1);
  if (lastSave && isSaved(session)) {
    $("saved").textContent =
      `Saved ${scoreCount(session)}. Look for ${lastSave.fileName} among your downloads. ` +
      "If it is not there, allow downloads for this page, and save again.";
  } else {
    const isOutdated = lastSave && isFinished(session);
    $("saved").textContent = isOutdated ? "Your last file lacks your latest scores. Save again." : "";
  }
}

function showSessions() {
  const latestFirst = [...sessions.values()].sort((one, other) => other.begun - one.begun);
  $("returning").hidden = sessions.size === 0;
  $("sessions").replaceChildren(...latestFirst.map(sessionButton));
}

function sessionButton(earlier) {
  const button = $("session").content.firstElementChild.cloneNode(true);
  const begun = new Date(earlier.begun).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  button.querySelector("bdi").textContent = raterName(earlier);
  button.querySelector(".quiet").textContent = `${scoreCount(earlier)}, begun ${begun}`;
  button.querySelector(".warning").hidden = !isFinished(earlier) || isSaved(earlier);
  button.addEventListener("click", () => resume(earlier.rater));
  return button;
}

function showBriefing(scale) {
  const parts = TEST.scales.length;
  $("part").textContent = parts > 1 ? `Part ${TEST.scales.indexOf(scale) + 1} of ${parts}` : "";
  $("briefing-title").textContent = SCALES[scale].title;
  $("briefing-text").textContent = SCALES[scale].briefing;
  showScreen("briefing", "continue");
}

function showTrial(trial) {
  $("count").textContent = `${SCALES[trial.scale].title} · ${session.position + 1} of ${session.trials.length}`;
  $("progress").max = session.trials.length;
  $("progress").value = session.position;
  $("question").textContent = SCALES[trial.scale].question;
  $("play-reference").hidden = !hasReference(trial);
  $("back").disabled = session.position === 0;
  showScores();
  showScreen("trial", hasReference(trial) ? "play-reference" : "play-clip");
}

function showScores() {
  const trial = currentTrial();
  const waiting = unheard(trial);
  const what = waiting === $("play-reference") ? "reference" : "clip";
  const isReview = trial.score !== null && !advancing;
  const advice = isReview ? "Change the score, or press Next." : "Choose a score, or listen again.";
  $("hint").textContent = waiting ? `Listen to the whole ${what} first.` : advice;
  $("next").disabled = !isReview;
  for (const button of scoreButtons) {
    button.lastElementChild.textContent = SCALES[trial.scale].labels[button.value - 1];
    button.setAttribute("aria-disabled", Boolean(waiting));
    button.setAttribute("aria-pressed", trial.score === Number(button.value));
  }
}

// ---- What a rater does ----

function switchTo(rater) {
  loadSessions();
  session = sessions.get(rater) ?? null;
  show();
}

/** Go on after the last score. A clip that has one would take a second click on the rater's name as a new score. */
function resume(rater) {
  switchTo(rater);
  if (!session) return;
  session.position = rated(session).length;
  show();
}

function rate(score) {
  const trial = currentTrial();
  if (unheard(trial)) return;
  // Only a first score moves on, to a clip that is locked until it is heard. So no second press can change another's.
  if (trial.score === null) advancing = setTimeout(() => move(1), SHOW_SCORE_MS);
  trial.score = score;
  session.revision += 1;
  store();
  showScores();
}

function move(step) {
  session.position += step;
  store();
  show({ autoplay: true });
}

function save() {
  download(session);
  store();
  $("saved").scrollIntoView({ block: "nearest" });
}

const onClick = (id, action) => $(id).addEventListener("click", action);
const onToggle = (id, start) => onClick(id, () => (player === $(id) ? stop() : start()));

onToggle("play-example", () => play($("play-example"), "volume"));
onToggle("play-reference", playReference);
onToggle("play-clip", playClip);
onClick("back", () => move(-1));
onClick("review", () => move(-1));
onClick("next", () => move(1));
onClick("leave", () => switchTo(null));
onClick("save", save);
onClick("save-early", save);
for (const button of scoreButtons) button.addEventListener("click", () => rate(Number(button.value)));

$("begin").addEventListener("submit", (event) => {
  event.preventDefault();
  session = newSession($("name").value.trim());
  store();
  show();
});

onClick("continue", () => {
  session.briefed.push(currentTrial().scale);
  store();
  show({ autoplay: true });
});

onClick("restart", () => {
  const { fileName } = session.saves.at(-1);
  if (!confirm(`This clears the ratings of ${raterName(session)} from this browser. Do you have ${fileName}?`)) return;
  removeSession(session.rater);
  switchTo(null);
});

// The second click of a double click would land on whatever the first one put in its place.
// The event's own count of clicks does not serve, as some phones give 1 for every tap.
let lastClick = null;

function dropDoubleClick(event) {
  if (event.detail === 0 || event.target.closest("[aria-disabled=true]")) return; // A key, or a click to no effect.
  const isSoon = lastClick && event.timeStamp - lastClick.timeStamp < DOUBLE_CLICK_MS;
  // Back and Next can scroll the page. A score that thus comes under the pointer takes no second click, however slow.
  const hasMoved = lastClick?.target.closest("#back, #next") && event.target.closest("#scores");
  const isNear = lastClick && Math.hypot(event.x - lastClick.x, event.y - lastClick.y) < DOUBLE_CLICK_PIXELS;
  const isDouble = isNear && (isSoon || hasMoved);
  lastClick = event;
  if (!isDouble || event.target.closest("#back, #next")) return;
  event.preventDefault();
  event.stopPropagation();
}

document.addEventListener("click", dropDoubleClick, { capture: true });

/** The Latin letter, digit or arrow that a key gives. In another script, or for want of Shift, its place decides. */
function keyName({ key = "", code = "" }) {
  return (/^([a-z\d]|Arrow.+)$/i.test(key) ? key : code.replace(/^(Key|Digit)/, "")).toLowerCase();
}

document.addEventListener("keydown", (event) => {
  // A held Enter would press each button that gets the focus, again and again.
  if (event.repeat && event.key === "Enter") event.preventDefault();
  if (event.ctrlKey || event.metaKey || event.altKey || event.repeat) return;
  const key = keyName(event);
  const shortcuts = { p: ["play-clip"], r: ["play-reference"], arrowleft: ["back", "review"], arrowright: ["next"] };
  const buttons = shortcuts[key]?.map($) ?? scoreButtons.filter((button) => button.value === key);
  const visible = buttons.find((button) => button.offsetParent !== null);
  if (!visible) return;
  event.preventDefault();
  visible.click();
});

// Two tabs of one rater follow each other, so that neither undoes the other's scores. Other raters are left in peace.
window.addEventListener("storage", ({ key, newValue }) => {
  if (!key?.startsWith(STORAGE_PREFIX)) return;
  const rater = key.slice(STORAGE_PREFIX.length);
  if (newValue === null) sessions.delete(rater);
  if (rater === session?.rater) {
    switchTo(rater);
  } else if (!session) {
    loadSessions();
    showSessions();
  }
});

// A page that the browser's Back button revives has missed those events.
window.addEventListener("pageshow", ({ persisted }) => persisted && switchTo(session?.rater));

// Finished scores are worth a warning even when they are stored, because a private window forgets them as it closes.
window.addEventListener("beforeunload", (event) => {
  const atRisk = storageWorks ? [session].filter((own) => own && isFinished(own)) : [...sessions.values()];
  if (!atRisk.every(isSaved)) event.preventDefault();
});

/** Listening time, and two seconds to choose each score. A reference is taken to be as long as its clip. */
function minutes() {
  const once = clips.reduce((sum, clip) => sum + TEST.clips[clip].seconds, 0);
  const each = TEST.scales.map((scale) => (hasReference({ scale }) ? 2 : 1) * once + 2 * clips.length);
  return Math.ceil(each.reduce((sum, seconds) => sum + seconds) / 60);
}

$("size").textContent = `${clips.length * TEST.scales.length} scores from 1 to 5. That takes about ${minutes()} min`;
$("unloaded").remove();
switchTo(null);
