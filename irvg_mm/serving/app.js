// Gradio runs this once, with the image picker's `props`, `upload` and `server`.
const select = (selector) => document.querySelector(selector);
// Capturing listeners precede Gradio's, and outlive the elements that it renders again.
const addCapturingListener = (type, listener) => window.addEventListener(type, listener, true);

function showNotice(text) {
  select('#notice').textContent = text;
  if (text) select('#notice').scrollIntoView({ block: 'nearest' });
}

// The current image and its predictions stay until the server has decoded the new `file`.
let latestFile;
async function selectImage(file) {
  latestFile = file;
  if (!file) return showNotice('Drop an image file.');
  if (file.size > props.max_megabytes * 2 ** 20) {
    return showNotice(`${file.name} exceeds ${props.max_megabytes} MB.`);
  }
  showNotice(`Uploading ${file.name}…`);
  const result = await upload(file).then(({ path }) => server.load_image(path)).catch(() => null);
  if (file !== latestFile) return;
  if (!result) return showNotice(`${file.name} could not be uploaded. Is irvg app running?`);
  if (result.error) return showNotice(result.error);
  showNotice('');
  props.value = result;
}

async function pasteImage() {
  const items = await navigator.clipboard?.read().catch(() => null);
  if (!items) return showNotice('The browser denies access to the clipboard; press Ctrl+V instead.');
  for (const item of items) {
    const type = item.types.find((name) => name.startsWith('image/'));
    if (type) return selectImage(new File([await item.getType(type)], 'clipboard', { type }));
  }
  showNotice('There is no image on the clipboard.');
}

const isFileDrag = (event) => event.dataTransfer.types.includes('Files') || event.target.closest('#image');
addCapturingListener('dragover', (event) => isFileDrag(event) && event.preventDefault());
addCapturingListener('drop', (event) => {
  if (!isFileDrag(event)) return;
  event.preventDefault();
  selectImage(event.dataTransfer.files[0]);
});
addCapturingListener('paste', ({ clipboardData, target }) => {
  const isTextPaste = target.matches('textarea, input') && clipboardData.types.includes('text/plain');
  if (clipboardData.files.length && !isTextPaste) selectImage(clipboardData.files[0]);
});
addCapturingListener('change', ({ target }) => {
  if (!target.matches('#image [type=file]') || !target.files.length) return;
  selectImage(target.files[0]);
  target.value = ''; // Otherwise, choosing the same file again would fire no event.
});

// Restore the last valid threshold on blur, where Gradio would turn an empty field into 0.
// `input` events are ignored, because deleting "0.7" passes through "0".
let lastValidThreshold;
for (const type of ['focus', 'change', 'blur']) {
  addCapturingListener(type, ({ target: field }) => {
    if (field !== select('#threshold [type=number]')) return;
    if (field.valueAsNumber >= 0 && field.valueAsNumber <= 1) {
      lastValidThreshold = field.value;
    } else if (type === 'blur') {
      field.value = lastValidThreshold;
      field.dispatchEvent(new Event('input', { bubbles: true }));
    }
  });
}

// Opens `figure` in the dialog at twice its width or more, or closes the dialog.
function toggleDialog(figure) {
  const dialog = select('#enlarged');
  if (dialog.open) return dialog.close();
  const heading = figure.closest('article').querySelector('h2');
  select('#enlarged div').replaceChildren(heading.cloneNode(true), figure.cloneNode(true));
  const button = select('#enlarged figure button');
  button.title = 'Close';
  button.style.minWidth = `${2 * figure.querySelector('button').offsetWidth}px`;
  dialog.showModal();
  (button.querySelector('.predicted-box') ?? button).scrollIntoView({ block: 'center', inline: 'center' });
}

addCapturingListener('click', ({ target }) => {
  if (target.closest('#upload')) select('#image [type=file]').click();
  else if (target.closest('#paste')) pasteImage();
  else if (target.closest('figure button')) toggleDialog(target.closest('figure'));
});
