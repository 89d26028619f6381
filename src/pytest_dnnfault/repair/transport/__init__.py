"""Carries a request to every client, and the sum of their replies back, past a server that can read neither.

    Session  --Parcel-->  Link  --Parcel-->  ClientNode (one for each client)
             <--Total---        <--Answer--

A `Link` is the server's part. It is `local.LocalLink` in one process, and `flower.link.FlowerLink` across machines.
"""
