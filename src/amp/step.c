/* The step (scan, decide, apply), the accumulation before it, and the report after it. */
#include "amp/optimizer.h"

#include <inttypes.h>

step_state *hst_optimizer_state(const hst_optimizer *optimizer) { return optimizer->state->data; }
int64_t hst_optimizer_revision(const hst_optimizer *optimizer) {
    return optimizer->revision + optimizer->scaler->revision;
}
void hst_optimizer_forget_table(hst_optimizer *optimizer) { optimizer->table_changed = true; }

static hst_status upload(const hst_optimizer *o, const void *to, const void *from, size_t bytes) {
    return o->device->kernels->upload(o->device, (void *)to, from, bytes);
}

static hst_status download(const hst_optimizer *o, void *to, const void *from, size_t bytes) {
    return o->device->kernels->download(o->device, to, from, bytes);
}

static hst_status lay_out(hst_optimizer *o) {
    step_args *s = &o->step;
    s->parameter_count = o->count;
    s->chunk_count = 0;
    for (int64_t i = 0; i < o->count; i++) {
        o->table[i].first_chunk = s->chunk_count;
        s->chunk_count += ceil_div(o->table[i].count, STEP_CHUNK);
    }
    const size_t owners_bytes = s->chunk_count * sizeof(int32_t);
    int32_t *owners = hst_heap_allocate(&o->device->host, owners_bytes);
    block *layout = owners
                        ? device_take(o->device, o->count * sizeof *o->table +
                                                     (o->count + s->chunk_count) * sizeof(double) +
                                                     owners_bytes)
                        : NULL;
    hst_status status = HST_OUT_OF_MEMORY;
    if (layout) {
        s->parameters = layout->data;
        s->squares = (double *)(s->parameters + o->count);
        s->chunk_squares = s->squares + o->count;
        s->chunk_owners = (int32_t *)(s->chunk_squares + s->chunk_count);
        for (int64_t chunk = 0, owner = 0; chunk < s->chunk_count; chunk++) {
            owner += owner + 1 < o->count && chunk == o->table[owner + 1].first_chunk;
            owners[chunk] = (int32_t)owner;
        }
        status = upload(o, s->chunk_owners, owners, owners_bytes);
    }
    hst_heap_release(&o->device->host, owners);
    if (status == HST_OK)
        o->layout = layout;
    else
        hst_pool_give(layout);
    o->table_changed = true;
    return status;
}

/* Brings the step's arguments and the device's table up to date, and scans. */
static hst_status scan(hst_optimizer *o, bool takes_sums, bool is_retry) {
    if (o->count == 0) return hst_fail(HST_INVALID, "step: the optimizer has no parameters");
    if (!o->layout) HST_TRY(lay_out(o));
    for (int64_t i = 0; i < o->count; i++) {
        const parameter_record *r = &o->records[i];
        const buffer gradient =
            takes_sums ? (buffer){r->has_sums ? r->sums->data : NULL, HST_FP32}
                       : (buffer){(void *)r->buffers.gradients,
                                  r->buffers.gradients ? r->buffers.gradient_dtype : HST_FP32};
        o->table_changed |= o->table[i].gradient.data != gradient.data ||
                            o->table[i].gradient.dtype != gradient.dtype;
        o->table[i].gradient = gradient;
        o->table[i].source_dtype = r->has_sums ? r->summed_dtype : gradient.dtype;
        o->table[i].group = o->groups[r->buffers.group];
    }
    if (o->table_changed)
        HST_TRY(upload(o, o->step.parameters, o->table, o->count * sizeof *o->table));
    o->table_changed = false;

    const double accumulated = !takes_sums                     ? 0
                               : o->options.sums_micro_batches ? 1
                                                               : o->accumulated_weight;
    o->step.state = o->state->data;
    o->step.scaler = o->scaler->state->data;
    o->step.algorithm = o->options.algorithm;
    o->step.moments = o->moments;
    o->step.rules = (step_rules){
        o->scaler->options,  !o->options.scaler,         o->max_grad_value, o->max_grad_norm,
        o->options.schedule, o->groups[0].learning_rate, accumulated,       is_retry};
    HST_TRY(o->device->kernels->step_scan(o->device, &o->step));
    o->has_scanned = true;
    return o->options.reduce ? o->options.reduce(o->options.reduce_user, o->step.squares, o->count)
                             : HST_OK;
}

bool hst_is_accumulating(const hst_optimizer *optimizer) {
    return optimizer->accumulated_weight > 0;
}

void hst_drop_accumulation(hst_optimizer *optimizer) {
    for (int64_t i = 0; i < optimizer->count; i++) optimizer->records[i].has_sums = false;
    optimizer->accumulated_weight = optimizer->accumulated_loss = 0;
}

static hst_status take_step(hst_optimizer *o, bool is_retry) {
    HST_TRY(scan(o, hst_is_accumulating(o), is_retry));
    if (hst_is_accumulating(o)) {
        const float loss = (float)(o->accumulated_loss / o->step.rules.accumulated);
        HST_TRY(upload(o, &o->step.state->report.loss, &loss, sizeof loss));
    }
    HST_TRY(o->device->kernels->step_decide(o->device, &o->step));
    hst_drop_accumulation(o);
    return o->device->kernels->step_apply(o->device, &o->step);
}

hst_status hst_step(hst_optimizer *optimizer, hst_step_report *report) {
    HST_TRY(take_step(optimizer, false));
    return report ? hst_optimizer_report(optimizer, report) : HST_OK;
}

hst_status hst_step_again(hst_optimizer *optimizer) { return take_step(optimizer, true); }

hst_status hst_scaler_before_step(hst_optimizer *optimizer, scaler_state *before) {
    return download(optimizer, before, &hst_optimizer_state(optimizer)->scaler_before,
                    sizeof *before);
}

hst_status hst_step_was_futile(hst_optimizer *optimizer, scaler_state before) {
    if (optimizer->options.scaler) return HST_OK;
    scaler_update(&before, &optimizer->scaler->options, true);
    const hst_step_outcome outcome = before.stuck_steps >= optimizer->scaler->options.patience
                                         ? HST_STEP_STALLED
                                         : HST_STEP_SKIPPED;
    HST_TRY(hst_scaler_write(optimizer->scaler, &before));
    return upload(optimizer, &hst_optimizer_state(optimizer)->report.outcome, &outcome,
                  sizeof outcome);
}

/* An overflow spreads from where it starts to every earlier layer, so the last is the one to name.
 */
static hst_status find_culprits(const hst_optimizer *o, hst_step_report *report) {
    double squares[256];
    for (int64_t first = 0; o->has_scanned && first < o->count; first += COUNT_OF(squares)) {
        const int64_t count = min64(o->count - first, COUNT_OF(squares));
        HST_TRY(download(o, squares, o->step.squares + first, count * sizeof *squares));
        for (int64_t i = 0; i < count; i++)
            if (!isfinite(squares[i]))
                report->culprit = o->records[first + i].name, report->culprit_count++;
    }
    return HST_OK;
}

hst_status hst_optimizer_probe(hst_optimizer *optimizer, bool *overflows) {
    hst_step_report found = {0};
    HST_TRY(scan(optimizer, false, false));
    HST_TRY(find_culprits(optimizer, &found));
    *overflows = found.culprit_count > 0;
    return HST_OK;
}

hst_status hst_optimizer_report(hst_optimizer *optimizer, hst_step_report *report) {
    HST_TRY(download(optimizer, report, optimizer->state->data, sizeof *report));
    if (report->applied_steps + report->skipped_steps == 0)
        return hst_fail(HST_INVALID, "there is no report before the first step");
    return report->outcome == HST_STEP_APPLIED ? HST_OK : find_culprits(optimizer, report);
}

hst_status hst_optimizer_health(hst_optimizer *optimizer, int64_t parameter,
                                hst_parameter_health *health) {
    if (parameter < 0 || parameter >= optimizer->count)
        return hst_fail(HST_INVALID, "there is no parameter %" PRId64 " among %" PRId64, parameter,
                        optimizer->count);
    step_progress p;
    double squares = 0;
    HST_TRY(download(optimizer, &p, optimizer->table[parameter].progress, sizeof p));
    if (optimizer->has_scanned)
        HST_TRY(download(optimizer, &squares, optimizer->step.squares + parameter, sizeof squares));
    const double sampled = (double)max64(p.health[SAMPLED], 1);
    *health = (hst_parameter_health){optimizer->records[parameter].name,
                                     optimizer->table[parameter].count,
                                     p.updates,
                                     p.overflows,
                                     !isfinite(squares),
                                     (double)p.health[UNDERFLOWED] / sampled,
                                     (double)p.health[LOST] / sampled};
    return HST_OK;
}

hst_status hst_reserve_sums(hst_optimizer *optimizer, parameter_record *record) {
    if (!record->sums)
        record->sums = device_take(optimizer->device, record->buffers.count * sizeof(float));
    return record->sums ? HST_OK : HST_OUT_OF_MEMORY;
}

/* The sums are unscaled, so the scale is free to change between micro-batches. */
hst_status hst_accumulate_with_loss(hst_optimizer *optimizer, double weight, double loss) {
    hst_optimizer *o = optimizer;
    float scale = 1;
    HST_TRY(hst_require(weight > 0, "a micro-batch's weight", weight, "above 0"));
    HST_TRY(hst_loss_scale(o, &scale));
    for (parameter_record *r = o->records; r < o->records + o->count; r++)
        if (r->buffers.gradients) HST_TRY(hst_reserve_sums(o, r));
    for (parameter_record *r = o->records; r < o->records + o->count; r++) {
        if (!r->buffers.gradients) continue;
        const strided sums = {r->sums->data, HST_FP32, {1}},
                      gradients = {(void *)r->buffers.gradients, r->buffers.gradient_dtype, {1}};
        map_args add = {r->has_sums ? MAP_AXPY : MAP_AFFINE,
                        {1, {r->buffers.count}},
                        sums,
                        {gradients},
                        {(float)(weight / scale)}};
        if (r->has_sums) add.in[1] = sums;
        HST_TRY(o->device->kernels->map(o->device, &add));
        r->has_sums = true;
        r->summed_dtype = r->buffers.gradient_dtype;
    }
    o->accumulated_weight += weight;
    o->accumulated_loss += weight * loss;
    return HST_OK;
}

hst_status hst_optimizer_accumulate(hst_optimizer *optimizer, double weight) {
    return hst_accumulate_with_loss(optimizer, weight, NAN);
}
