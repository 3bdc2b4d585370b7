//! The address of another server.

use std::time::Duration;

use crate::base::error::{Origin, Report};

/// Paddle's own server and Oarlock both know their default service by this name.
pub const SERVICE: &str = "baidu.paddle_serving.predictor.general_model.GeneralModelService";

/// How long another server has to answer, as in Paddle's GeneralRemoteOp.
pub const TIMEOUT: Duration = Duration::from_secs(80);

/// The host is looked up at each connection, so it need not exist yet.
pub fn check(address: &str, at: &Origin, report: &mut Report) {
    let is_host = |host: &str| !host.is_empty() && !host.contains(['/', ' ', ',']);
    if !address
        .rsplit_once(':')
        .is_some_and(|(host, port)| is_host(host) && port.parse::<u16>().is_ok_and(|port| port > 0))
    {
        report.error(at, format!("{address:?} is no address; write HOST:PORT, such as 127.0.0.1:9393, one at a time"));
    }
}
