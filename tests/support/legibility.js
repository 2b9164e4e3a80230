// What cannot be read on the page: whatever is cut off or off the screen, and text with too little contrast.
() => {
  const LEAST_CONTRAST = 4.5; // WCAG's level AA
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const known = new Map();

  // Of colours that are painted one over another.
  function luminance(colours) {
    if (!known.has(String(colours))) {
      for (const colour of colours) Object.assign(canvas, { fillStyle: colour }).fillRect(0, 0, 1, 1);
      const linear = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
      const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((value) => linear(value / 255));
      known.set(String(colours), 0.2126 * r + 0.7152 * g + 0.0722 * b);
    }
    return known.get(String(colours));
  }
  const backgrounds = (element) => (element ? [...backgrounds(element.parentElement), getComputedStyle(element).backgroundColor] : []);

  const faults = new Set();
  for (const element of document.querySelectorAll("body *")) {
    if (!element.checkVisibility()) continue;
    const [style, label] = [getComputedStyle(element), `${element.localName}.${element.classList} ${element.textContent.slice(0, 40)}`];
    if (!element.closest("pre, textarea, input, select, #who")) {
      if (element.getBoundingClientRect().right > innerWidth + 1) faults.add(`off the screen: ${label}`);
      if (style.overflowX !== "visible" && element.scrollWidth > element.clientWidth + 1) faults.add(`cut off: ${label}`);
    }
    if ([...element.childNodes].some((node) => node instanceof Text && node.data.trim()) && !element.disabled) {
      const behind = backgrounds(element);
      const [dark, light] = [luminance(behind), luminance([...behind, style.color])].sort((a, b) => a - b);
      if ((light + 0.05) / (dark + 0.05) < LEAST_CONTRAST) faults.add(`faint: ${label}`);
    }
  }
  return [...faults];
}
