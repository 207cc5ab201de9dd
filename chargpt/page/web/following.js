// Following a run, or the lab, from its process. The page never stops listening: a connection can drop,
// and a run that has ended can be resumed. page/server.py has the other side.

const RETRY_MILLISECONDS = 1000;
const SILENT_SECONDS = 8; // the server speaks at least every four

/** @type {{ key: string | null }} The key of the process that is being followed, while it lasts. */
export const link = { key: null };

/** @type {(bytes: Uint8Array) => string} */
const inHex = (bytes) => Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");

/** @type {(secret: string, message: string) => Promise<string>} */
async function sign(secret, message) {
  const [raw, data] = [secret, message].map((text) => new TextEncoder().encode(text));
  const algorithm = { name: "HMAC", hash: "SHA-256" };
  const key = await crypto.subtle.importKey("raw", raw, algorithm, false, ["sign"]);
  return inHex(new Uint8Array(await crypto.subtle.sign(algorithm, key, data), 0, 16));
}

/**
 * Of the process that has the port now, if that is this run's. Anyone may have taken it.
 * @type {(secret: string) => Promise<string>}
 */
async function currentKey(secret) {
  const challenge = inHex(crypto.getRandomValues(new Uint8Array(16)));
  const { proof, salt } = await (await fetch(`/hello?challenge=${challenge}`)).json();
  if (proof !== (await sign(secret, `hello ${challenge}`))) throw new Error("Another server.");
  return sign(secret, `key ${salt}`);
}

/**
 * @param {string} secret
 * @param {(data: any) => void} show
 * @param {(since: Date | null) => void} silent Told when the run was last heard, once it has gone or is silent; and null when it speaks.
 */
export function follow(secret, show, silent) {
  let heard = new Date();
  let latest = "";
  /** @param {string} key */
  const listen = (key) => {
    history.replaceState(null, "", `?key=${key}${location.hash}`); // so that a reload works
    link.key = key;
    const events = new EventSource(`/events?key=${key}`);
    events.onmessage = ({ data }) => {
      heard = new Date();
      silent(null);
      if (data === "null" || data === latest) return;
      latest = data;
      show(JSON.parse(data));
    };
    events.onerror = () => {
      link.key = null;
      events.close(); // browsers differ in whether they would try again
      setTimeout(reconnect, RETRY_MILLISECONDS);
    };
  };
  const reconnect = () =>
    currentKey(secret).then(listen, () => {
      silent(heard);
      setTimeout(reconnect, RETRY_MILLISECONDS);
    });
  listen(new URLSearchParams(location.search).get("key") ?? "");
  setInterval(() => {
    if (Date.now() - heard.getTime() > 1000 * SILENT_SECONDS) silent(heard);
  }, 1000);
}
