//! Decides which ports to open, from Paddle's flags and Triton's.

use super::{
    access,
    flags::{Flags, spelled},
};
use crate::base::{
    error::{Origin, Report},
    spec::{PortPlan, Protocols},
};

/// Plans the ports. `main` holds those of Paddle's dialects. Without them or `--port`, Triton's ports open by default.
pub fn plan(flags: &Flags, main: &[u16], report: &mut Report) -> Vec<PortPlan> {
    let is_set = |name: &str| flags.origin(name).is_some();
    let plan = |host_flags: &[&'static str], port_flag, port, protocols| {
        let host_flag = host_flags.iter().copied().find(|name| is_set(name)).unwrap_or("host");
        PortPlan { host: flags.text(host_flag).into(), port, host_flag, port_flag, protocols, tls: None }
    };
    let mut ports: Vec<PortPlan> = Vec::new();
    let all = Protocols { http: true, grpc: true };
    let by_flag = (main.is_empty() && is_set("port")).then(|| flags.number("port") as u16);
    ports.extend(main.iter().copied().chain(by_flag).map(|port| plan(&[], "port", port, all)));

    let prometheus = flags.is_on("enable_prometheus");
    for name in ["prometheus_port", "prometheus_host"] {
        if let Some(origin) = flags.origin(name).filter(|_| !prometheus) {
            report.notice(origin, format!("--{name} has no effect without --enable_prometheus"));
        }
    }
    if prometheus {
        let host = flags.text("prometheus_host").into();
        let port = flags.number("prometheus_port") as u16;
        let host_flag = "prometheus_host";
        let port_flag = "prometheus_port";
        ports.push(PortPlan { host, port, host_flag, port_flag, protocols: Protocols::METRICS, tls: None });
    }

    for (allow_flag, port_flag, host_flags, protocols) in [
        ("allow_http", "http_port", &["http_address"][..], Protocols { grpc: false, ..all }),
        ("allow_grpc", "grpc_port", &["grpc_address"], Protocols { http: false, ..all }),
        ("allow_metrics", "metrics_port", &["metrics_address", "http_address"], Protocols::METRICS),
    ] {
        let at = |name| flags.origin(name).unwrap_or(&Origin::CommandLine);
        let allow = spelled(allow_flag);
        let port = spelled(port_flag);
        if !flags.is_on(allow_flag)
            && protocols != Protocols::METRICS
            && ports.iter().any(|other| other.port_flag == "port")
        {
            report.error(
                at(allow_flag),
                format!("--{allow}=false cannot hold: --port speaks every protocol; remove one"),
            );
        }
        // With --port alone, a repository is served as Paddle's configs are: on that one port.
        if flags.is_on(allow_flag) && (is_set(port_flag) || (main.is_empty() && !is_set("port"))) {
            let new = plan(host_flags, port_flag, flags.number(port_flag) as u16, protocols);
            let serves = |plan: &PortPlan| plan.protocols != Protocols::METRICS && plan.port != 0;
            match ports
                .iter_mut()
                .find(|old| (&old.host, old.port) == (&new.host, new.port) && serves(old) && serves(&new))
            {
                Some(old) => {
                    old.protocols = Protocols {
                        http: old.protocols.http || protocols.http,
                        grpc: old.protocols.grpc || protocols.grpc,
                    }
                }
                None => ports.push(new),
            }
        } else {
            let need =
                if flags.is_on(allow_flag) { format!("without --{port}") } else { format!("with --{allow}=false") };
            for name in [port_flag, host_flags[0]].into_iter().filter(|name| is_set(name)) {
                report.notice(at(name), format!("--{} has no effect {need}", spelled(name)));
            }
        }
    }
    if ports.iter().all(|port| port.protocols == Protocols::METRICS) {
        report.error(&Origin::CommandLine, "--allow-http and --allow-grpc are both false; allow one");
    }
    access::secure(flags, &mut ports, report);
    ports
}
