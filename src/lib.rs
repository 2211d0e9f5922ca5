//! Braid, an NCCL network plugin that balances each connection over many TCP flows.
