//! The MCP endpoints and the bridge.
