// A canvas that repaints at the device's resolution when its size or the theme changes.

/** @typedef {(context: CanvasRenderingContext2D, width: number, height: number) => void} Painter */

/** @type {Map<string, string>} */
const colorCache = new Map();

/**
 * Returns the value of the CSS color variable `name` in the current theme.
 * @param {string} name
 */
export function getThemeColor(name) {
  let value = colorCache.get(name);
  if (value === undefined) {
    const probe = document.body.appendChild(document.createElement("i"));
    probe.style.color = `var(--${name})`;
    value = getComputedStyle(probe).color;
    colorCache.set(name, value);
    probe.remove();
  }
  return value;
}

export class ChartCanvas extends HTMLElement {
  #canvas = document.createElement("canvas");
  #resizeObserver = new ResizeObserver(() => this.repaint());
  /** @type {Painter} */
  #painter = () => {};

  connectedCallback() {
    this.role = "img";
    this.append(this.#canvas);
    this.#resizeObserver.observe(this);
  }

  disconnectedCallback() {
    this.#resizeObserver.disconnect();
  }

  /**
   * @param {string} description The accessible name, for screen readers.
   * @param {Painter} painter Its coordinates are CSS pixels.
   */
  paint(description, painter) {
    this.ariaLabel = description;
    this.#painter = painter;
    this.repaint();
  }

  repaint() {
    const { clientWidth: width, clientHeight: height } = this;
    const context = this.#canvas.getContext("2d");
    if (!context || width === 0) return;
    this.#canvas.width = Math.round(width * devicePixelRatio);
    this.#canvas.height = Math.round(height * devicePixelRatio);
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = `11px ${getComputedStyle(this).fontFamily}`;
    context.textBaseline = "middle";
    this.#painter(context, width, height);
  }
}

customElements.define("chart-surface", ChartCanvas);

export function repaintAll() {
  colorCache.clear();
  for (const surface of document.querySelectorAll("chart-surface")) {
    if (surface instanceof ChartCanvas) surface.repaint();
  }
}
