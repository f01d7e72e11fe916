"""The stages that the clients' messages go through: falsify, encode, send, decode, combine."""
