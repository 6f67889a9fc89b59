// The threshold curve and the case list. User-supplied strings enter the DOM only as text nodes.
const PAGE_SIZE = 24;
const CHANGES = [['fixed', 'Fixed'], ['broken', 'Broken']];
const SUMMARY_KEYS = ['image', 'kind', 'source_text'];
const HEATMAP_WIDTH_RATIO = 0.4;
const FILTER_IDS = ['outcome', 'change', 'key', 'value', 'word'];
const MIN_ENLARGEMENT = 2;
// Scripts that do not delimit words, or that attach particles to them, have no word boundaries.
const WORD_CHARACTER = String.raw`[[\p{L}\p{N}\p{M}]--[${['Hani', 'Hira', 'Kana', 'Hang', 'Thai', 'Laoo', 'Khmr', 'Mymr']
  .map((script) => String.raw`\p{scx=${script}}`).join('')}]]`;
const WORD_BOUNDARY = `(?!(?<=${WORD_CHARACTER})${WORD_CHARACTER})`;

const getElement = (id) => document.getElementById(id);
const formatCount = (count) => count.toLocaleString('en');
const normalizeText = (text) => text.normalize('NFKC').toLowerCase();

const data = JSON.parse(getElement('data').textContent);
const isComparison = data.run_names.length > 1;
const dialog = document.querySelector('dialog');
let matchingCases = [];

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function createBox(className, [x1, y1, x2, y2], [width, height]) {
  const box = createElement('span', { className: `box ${className}` });
  const insets = [y1 / height, 1 - x2 / width, 1 - y2 / height, x1 / width];
  box.style.inset = insets.map((inset) => `${100 * Math.min(1, Math.max(0, inset))}%`).join(' ');
  return box;
}

function createImageFrame(item, src, boxesByClass, isEnlarged) {
  const { size, error } = data.images[item.image_index];
  if (error) return createElement('p', { className: 'image-error' }, error);
  const image = createElement('img', { src, alt: item.text });
  const container = createElement('span', { className: 'image' }, image);
  container.style.setProperty('--aspect-ratio', size[0] / size[1]);
  for (const [className, boxes] of Object.entries(boxesByClass)) {
    container.append(...boxes.map((box) => createBox(className, box, size)));
  }
  if (isEnlarged) return createElement('div', { className: 'frame' }, container);
  const onclick = () => openDialog(item, image.width);
  const ariaLabel = `Enlarge: ${item.text}`;
  return createElement('button', { className: 'frame', ariaLabel, onclick }, container);
}

// Zooms all images of the dialog, keeping the center of each frame fixed.
function setZoom(zoom) {
  const frames = [...dialog.querySelectorAll('.frame')];
  const centers = frames.map((frame) => [
    (frame.scrollLeft + frame.clientWidth / 2) / frame.scrollWidth,
    (frame.scrollTop + frame.clientHeight / 2) / frame.scrollHeight,
  ]);
  getElement('zoom').value = zoom;
  dialog.style.setProperty('--zoom', getElement('zoom').value);
  frames.forEach((frame, index) => {
    const [x, y] = centers[index];
    frame.scrollTo(x * frame.scrollWidth - frame.clientWidth / 2, y * frame.scrollHeight - frame.clientHeight / 2);
  });
}

function openDialog(item, thumbnailWidth) {
  getElement('enlarged').replaceChildren(createCard(item, true));
  dialog.showModal();
  setZoom(1);
  setZoom(Math.ceil((MIN_ENLARGEMENT * thumbnailWidth) / dialog.querySelector('.image').offsetWidth));
  for (const frame of dialog.querySelectorAll('.frame')) {
    const box = frame.querySelector('.box')?.getBoundingClientRect();
    const view = frame.getBoundingClientRect();
    if (box) frame.scrollBy((box.left + box.right - view.left - view.right) / 2, (box.top + box.bottom - view.top - view.bottom) / 2);
  }
}

function createPredictionFigure(item, runIndex, isEnlarged) {
  const { boxes, rejected_boxes, is_error, outcome, description } = item.predictions[runIndex];
  const [change] = CHANGES.find(([name]) => `${runIndex}:${name}` in item.groups) ?? [];
  const runName = createElement('bdi', {}, data.run_names[runIndex]);
  const caption = createElement(
    'figcaption',
    {},
    isComparison ? createElement('div', {}, runName, change ? ` (${change})` : '') : '',
    createElement('b', { className: is_error ? 'bad' : 'good' }, outcome),
    createElement('small', {}, description),
  );
  const boxesByClass = { 'ground-truth': item.gt_boxes, prediction: boxes, rejected: rejected_boxes };
  const { src } = data.images[item.image_index];
  return createElement('figure', {}, createImageFrame(item, src, boxesByClass, isEnlarged), caption);
}

function createHeatmapFigure(item, isEnlarged) {
  const { src, peak } = item.heatmap;
  const text = `Centerpoint probability, from dark (0) to bright (${peak}).`;
  const caption = createElement('figcaption', {}, createElement('small', {}, text));
  return createElement('figure', {}, createImageFrame(item, src, {}, isEnlarged), caption);
}

function createCard(item, isEnlarged = false) {
  const figures = item.predictions.map((_, index) => createPredictionFigure(item, index, isEnlarged));
  if (item.heatmap) figures.push(createHeatmapFigure(item, isEnlarged));
  const attributes = [...item.attributes]
    .filter(([key, value]) => value !== '(missing)' && (isEnlarged || SUMMARY_KEYS.includes(key)))
    .map((pair) => pair.map((text) => createElement('bdi', {}, text)))
    .map(([key, value]) => createElement('small', {}, key, ': ', value));
  return createElement(
    'article',
    { className: isEnlarged ? '' : 'panel', tabIndex: -1 },
    createElement('h3', { dir: 'auto' }, item.text),
    createElement('div', { className: 'figures' }, ...figures),
    ...attributes,
  );
}

function setOptions(id, emptyLabel, valueLabelPairs) {
  const options = valueLabelPairs.map(([value, label]) => new Option(label, value));
  getElement(id).replaceChildren(new Option(emptyLabel, ''), ...options);
}

function getGroupOptions(nameLabelPairs) {
  return data.run_names.flatMap((runName, runIndex) =>
    nameLabelPairs
      .map(([name, label]) => [`${runIndex}:${name}`, isComparison ? `${label}: ${runName}` : label])
      .filter(([group]) => group in data.group_sizes),
  );
}

// Key and value options have the prefix "=", to tell a record's empty string from "no filter".
const getValuePrefix = (id) => (id === 'key' || id === 'value' ? '=' : '');

function updateValueOptions(requiredValue) {
  const keyOption = getElement('key').value;
  const cases = keyOption ? data.cases : [];
  const values = new Set(cases.map((item) => item.attributes.get(keyOption.slice(1))));
  values.add(requiredValue).delete(undefined);
  const sortedValues = [...values].sort(new Intl.Collator('en', { numeric: true }).compare);
  setOptions('value', 'Any', sortedValues.map((value) => [`=${value}`, value]));
  getElement('value').disabled = !keyOption;
}

// Without a selected group, sort by (changed between runs, is an error, severity from 0 to 1).
function getSortKey(item, group) {
  if (group) return item.groups[group];
  const { predictions } = item;
  const hasChanged = predictions.some(({ is_error }) => is_error !== predictions[0].is_error);
  const runKeys = predictions.map(({ is_error, severity }) => 2 * is_error + severity);
  return 4 * hasChanged + Math.max(...runKeys);
}

function createWordPattern(word) {
  const literal = word.replace(/[\\^$.*+?()[\]{}|]/g, '\\$&');
  return new RegExp(WORD_BOUNDARY + literal + WORD_BOUNDARY, 'v');
}

function applyFilters() {
  const groups = [getElement('outcome').value, getElement('change').value].filter(Boolean);
  const words = normalizeText(getElement('word').value).split(/\s+/).filter(Boolean).map(createWordPattern);
  const key = getElement('key').value.slice(1);
  const valueOption = getElement('value').value;
  matchingCases = data.cases
    .filter((item) => groups.every((group) => group in item.groups))
    .filter((item) => !valueOption || item.attributes.get(key) === valueOption.slice(1))
    .filter((item) => words.every((word) => word.test(normalizeText(item.text))))
    .sort((a, b) => getSortKey(b, groups[0]) - getSortKey(a, groups[0]));
  let status = `${formatCount(matchingCases.length)} of this file's ${formatCount(data.cases.length)} cases match, worst first.`;
  if (data.cases.length < data.record_count && groups.length === 1 && !valueOption && !words.length) {
    status += ` The full dataset has ${formatCount(data.group_sizes[groups[0]])} such cases.`;
  }
  getElement('status').textContent = status;
  getElement('cards').replaceChildren();
  appendNextPage();
}

// Returns the first new card.
function appendNextPage() {
  const start = getElement('cards').childElementCount;
  const cards = matchingCases.slice(start, start + PAGE_SIZE).map((item) => createCard(item));
  getElement('cards').append(...cards);
  const remainingCount = matchingCases.length - start - cards.length;
  getElement('more').hidden = !remainingCount;
  getElement('more').textContent = `Show more (${formatCount(remainingCount)} left)`;
  return cards[0];
}

// The URL's fragment holds the filters, so that they survive a reload and can be shared.
function formatFragment(filters) {
  return `#${new URLSearchParams(filters)}`;
}

function loadFilters() {
  const filters = new URLSearchParams(location.hash.slice(1));
  for (const id of FILTER_IDS) {
    const control = getElement(id);
    if (id === 'value') updateValueOptions(filters.get(id) ?? undefined);
    control.value = filters.has(id) ? getValuePrefix(id) + filters.get(id) : '';
    if (control.selectedIndex < 0 || control.disabled) control.value = '';
  }
  applyFilters();
}

function saveFilters() {
  const filters = FILTER_IDS.filter((id) => getElement(id).value)
    .map((id) => [id, getElement(id).value.slice(getValuePrefix(id).length)]);
  applyFilters();
  history.replaceState(null, '', formatFragment(filters));
}

function showOperatingPoint(runIndex, pointIndex) {
  const [threshold, ...metrics] = data.curves[runIndex][pointIndex];
  const [tAcc, rFad, rMix] = metrics.map((value) => value.toFixed(2));
  const text = `threshold ${threshold}\nt_acc ${tAcc}, r_fad ${rFad}, r_mix ${rMix}`;
  const { x, y } = plottedPoints.find((point) => point.runIndex === runIndex && point.pointIndex === pointIndex);
  getElement(`point${runIndex}`).value = text;
  getElement(`slider${runIndex}`).ariaValueText = text;
  getElement(`marker${runIndex}`).setAttribute('transform', `translate(${x} ${y})`);
}

function showSelectedPoints() {
  for (const runIndex of curveIndices) {
    showOperatingPoint(runIndex, getElement(`slider${runIndex}`).valueAsNumber);
  }
}

// Hovering previews the nearest point of any curve, and pressing selects it.
function handleCurvePointer({ clientX, clientY, buttons, currentTarget: svg }) {
  const { x, y } = new DOMPoint(clientX, clientY).matrixTransform(svg.getScreenCTM().inverse());
  const getDistance = (point) => Math.hypot(point.x - x, point.y - y);
  const { runIndex, pointIndex } = plottedPoints.reduce((a, b) => (getDistance(b) < getDistance(a) ? b : a));
  if (buttons) getElement(`slider${runIndex}`).value = pointIndex;
  showSelectedPoints();
  showOperatingPoint(runIndex, pointIndex);
}

const curveIndices = [...data.curves.keys()].filter((index) => data.curves[index].length);
const plottedPoints = [...document.querySelectorAll('#curve polyline')].flatMap((line, index) =>
  Array.from(line.points, ({ x, y }, pointIndex) => ({ x, y, pointIndex, runIndex: curveIndices[index] })),
);
for (const runIndex of curveIndices) {
  const slider = getElement(`slider${runIndex}`);
  const curve = data.curves[runIndex];
  const currentIndex = curve.findIndex(([threshold]) => threshold === data.thresholds[runIndex]);
  // If the threshold in use is unknown, start at the highest r_mix.
  const rMixValues = curve.map((point) => point.at(-1));
  slider.value = currentIndex >= 0 ? currentIndex : rMixValues.indexOf(Math.max(...rMixValues));
  slider.oninput = showSelectedPoints;
}
getElement('curve')?.addEventListener('pointerdown', handleCurvePointer);
getElement('curve')?.addEventListener('pointermove', handleCurvePointer);
getElement('curve')?.addEventListener('pointerleave', showSelectedPoints);
showSelectedPoints();

for (const item of data.cases) item.attributes = new Map(item.attributes);
const keys = new Set(data.cases.flatMap((item) => [...item.attributes.keys()]));
setOptions('key', 'None', [...keys].sort().map((key) => [`=${key}`, key]));
setOptions('outcome', 'Any', getGroupOptions(data.outcomes));
setOptions('change', 'Any', getGroupOptions(CHANGES));
getElement('change').parentElement.hidden = !isComparison;
const heatmapWidth = data.cases.some((item) => item.heatmap) ? HEATMAP_WIDTH_RATIO : 0;
getElement('cards').style.setProperty('--figures-per-card', data.run_names.length + heatmapWidth);

for (const id of ['outcome', 'change', 'value', 'word']) getElement(id).oninput = saveFilters;
getElement('key').oninput = () => {
  updateValueOptions();
  saveFilters();
};
getElement('clear').onclick = () => {
  history.replaceState(null, '', '#');
  loadFilters();
};
getElement('zoom').oninput = ({ target }) => setZoom(target.value);
getElement('more').onclick = () => appendNextPage().focus();
getElement('close').onclick = () => dialog.close();
for (const link of document.querySelectorAll('a[href="#cases"]')) {
  const hasFilters = Object.keys(link.dataset).length > 0;
  if (hasFilters) link.href = formatFragment({ ...link.dataset });
  link.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    history.pushState(null, '', hasFilters ? link.href : location.href);
    loadFilters();
    getElement('cases').scrollIntoView();
    getElement('cases').focus({ preventScroll: true });
  };
}
window.onpopstate = loadFilters;
dialog.closedBy = 'any';
getElement('enlarged').before(document.querySelector('.legend').cloneNode(true));
loadFilters();
