"""`ship`: sends a project's files to the workers, and has them run the new code.

A shipment is only announced, with each call. A callee that lacks it fetches it from that caller before it
runs the call. So no call can overtake its code, and a late joiner gets it from whoever calls first.

| module | job |
|---|---|
| `selection` | Chooses the files to send |
| `cache` | Keeps them on a host, by content |
| `reloading` | Makes the modules that are already imported run the new files |
| `shipper` | Announces, fetches and installs shipments |
"""
