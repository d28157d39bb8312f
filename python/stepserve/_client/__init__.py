"""The NumPy client. It never imports torch, and imports pandas only to map a DataFrame.

Every call is written once, as a coroutine over a `Connection`. `AsyncClient` awaits them. `Client` gives them
a connection that blocks instead of suspending, so they run to their end with no event loop.
"""
