"""The web console, as an ASGI app to mount behind a login. `outlive console` serves it alone.

It needs none of your code. To show a thread's messages, it needs that framework's extra.

**Finding things.** The search box (press `/`) takes the whole of a run's id, a thread, a user, an
intent or an effect's key, in any tenant that the console serves. Spaces and letter case do not
matter. Times are in UTC. `/wait?id=...`, `/effect?id=...` and `/run?id=...`, with `&tenant=...`,
are links to put in a notification.

**Deciding.**

- An approval's form is made from the tool's schema, and an unknown effect's from its return type.
  What cannot be carried out is refused, and the form comes back with what you typed.
- A field that you leave alone is sent exactly as it was. A whole number takes digits alone, and no
  number is rounded. An argument of over 20,000 characters is shown, but cannot be edited.
- An ADK confirmation's payload is in the same form. Change it or the arguments, not both.
- If someone has decided on the same thing since your page was drawn, your decision is refused, even
  if it is the same. So a double click runs a schedule once, and sends one event.
- An undo takes back what its preview showed. If the run has sent more, you get a new preview.
- Up to 200 runs can be retried or cancelled at once, after a review of which.
- The banner after a decision says how the run stands, also if no worker serves it.

**Refreshing.** Pages refresh every few seconds until you press Live, except for memory, search and
previews. What you have typed stays, also through a reload, in that tab's session storage. A card
that someone else has settled leaves a gap, and a button that has just moved or appeared takes no
click for a moment. Without JavaScript, everything else works.

**What it guards against.**

- A post is taken only if the browser says that it came from the same origin (`Sec-Fetch-Site`, or
  else `Origin`). Over plain HTTP, a proxy in front has to pass `Host` on unchanged.
- Whatever a user or a model wrote is escaped, and control characters and text-direction marks are
  spelled out. What you decide on is never shortened. Results and messages are, after 20,000
  characters.
- Its content security policy allows only its own script and style, and no framing. Nothing loads
  from elsewhere, and pages are not cached.
"""

from outlive.base.extras import needs_extra

with needs_extra("console"):
    from outlive.console.app import ReadOnly, create_app

__all__ = ["ReadOnly", "create_app"]
