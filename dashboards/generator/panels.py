"""The few kinds of panel that the dashboards are made of. Each must be given a description and a unit."""

from collections.abc import Mapping
from typing import TypeVar

from grafana_foundation_sdk.builders import bargauge, common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

Panel = timeseries.Panel | stat.Panel | bargauge.Panel | table.Panel
AnyPanel = TypeVar("AnyPanel", timeseries.Panel, stat.Panel, bargauge.Panel, table.Panel)

SOURCE = options.DataSourceRef(type_val="prometheus", uid="${datasource}")


def _described(panel: AnyPanel, title: str, about: str, unit: str) -> AnyPanel:
    return panel.title(title).description(about).unit(unit).datasource(SOURCE).height(8)


def _query(expr: str, index: int = 0) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(SOURCE).ref_id(chr(ord("A") + index)).expr(expr)


def _red_from(value: float | None) -> dashboard.ThresholdsConfig:
    steps = [model.Threshold(color="green")] + ([] if value is None else [model.Threshold(value, "red")])
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps)


def _transform(name: str, **settings: object) -> model.DataTransformerConfig:
    return model.DataTransformerConfig(name, options=settings)


def _last() -> common.ReduceDataOptions:
    return common.ReduceDataOptions().calcs(["lastNotNull"])


def graph(title: str, about: str, unit: str, queries: Mapping[str, str], limit: float | None = None) -> Panel:
    """Lines over time. `queries` maps each legend to its query; `limit` draws the alert's threshold."""
    panel = _described(timeseries.Panel(), title, about, unit).min(0).fill_opacity(8)
    panel.legend(common.VizLegendOptions().show_legend(True).display_mode(options.LegendDisplayMode.LIST))
    panel.tooltip(common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI).sort(options.SortOrder.DESCENDING))
    if limit is not None:
        line = common.GraphThresholdsStyleConfig().mode(options.GraphThresholdsStyleMode.DASHED)
        panel.thresholds(_red_from(limit)).thresholds_style(line).axis_soft_max(limit)
    for index, (legend, expr) in enumerate(queries.items()):
        panel.with_target(_query(expr, index).legend_format(legend).range())
    return panel


def number(title: str, about: str, unit: str, expr: str, red_from: float | None = None) -> Panel:
    panel = _described(stat.Panel(), title, about, unit).height(4).with_target(_query(expr).instant())
    return panel.reduce_options(_last()).thresholds(_red_from(red_from)).graph_mode(options.BigValueGraphMode.NONE)


def shares(title: str, about: str, legend: str, expr: str, red_from: float) -> Panel:
    """The ten largest values from 0 to 1, as bars."""
    query = _query(f"sort_desc(topk(10, {expr}))").legend_format(legend).instant()
    panel = _described(bargauge.Panel(), title, about, "percentunit").min(0).max(1).with_target(query)
    return panel.reduce_options(_last()).thresholds(_red_from(red_from)).orientation(options.VizOrientation.HORIZONTAL)


def _table(title: str, about: str, unit: str, expr: str) -> table.Panel:
    panel = _described(table.Panel(), title, about, unit)
    # Or rank 3 would be shown in the panel's unit.
    panel.override_by_field_type("string", [model.DynamicConfigValue("unit", "string")])
    return panel.with_target(_query(expr).format(PromQueryFormat.TABLE).instant())


def listing(title: str, about: str, unit: str, expr: str, value: str | None) -> table.Panel:
    """A column for each label. `value` heads the value's column; None hides it."""
    hidden = {"Time": True, "Value": value is None}
    tidy = _transform("organize", excludeByName=hidden, renameByName={"Value": value or ""})
    panel = _table(title, about, unit, expr).with_transformation(tidy).filterable(True)
    return panel.sort_by([common.TableSortByFieldState().display_name(value).desc(True)]) if value else panel


def matrix(title: str, about: str, unit: str, expr: str, rows: str, columns: str) -> Panel:
    """One label down and another across, each cell coloured by its value."""
    panel = _table(title, about, unit, expr).height(12).min(0).min_width(80)
    panel.with_transformation(_transform("sortBy", sort=[{"field": columns}]))
    panel.with_transformation(_transform("sortBy", sort=[{"field": rows}]))
    panel.with_transformation(
        _transform("groupingToMatrix", rowField=rows, columnField=columns, valueField="Value", emptyValue="null")
    )
    panel.color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.CONTINUOUS_BLUES))
    coloured = model.DynamicConfigValue("custom.cellOptions", {"type": "color-background"})
    return panel.override_by_field_type("number", [coloured])
