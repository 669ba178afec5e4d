/* Built-in chat formats, the choice between base and chat models, and what ends an answer. */
#include "quantize/chat_import.h"
#include "quantize/generation_import.h"
#include "runtime/chat.h"
#include "tests/data/tokenizer/folders.h"

typedef struct {
    opened_folder folder;
    imported_chat chat;
} chat_model;

static void chat_model_open(chat_model *self, const char *folder) {
    qerror err;
    assert_ok(folder_open(&self->folder, folder, &err));
    assert_ok(chat_import(&self->chat, &self->folder.settings, self->folder.tokenizer, &err));
}

static void chat_model_close(chat_model *self) {
    imported_chat_free(&self->chat);
    folder_close(&self->folder);
}

/* `sample` has `messages`, as pairs of a role and a text, and maybe `variables`. */
static bool encode_sample(const chat_model *model, const cJSON *sample, token_list *ids, qerror *err) {
    chat conversation;
    bool ok = chat_open(&conversation, model->chat.section, "the model", model->folder.tokenizer, err);
    const cJSON *item;
    cJSON_ArrayForEach(item, json_member(sample, "variables")) {
        assert_true(ok && chat_set(&conversation, item->string, cJSON_Duplicate(item, true)));
    }
    cJSON_ArrayForEach(item, json_member(sample, "messages")) {
        chat_add(&conversation, item->child->valuestring, item->child->next->valuestring);
    }
    ok = ok && chat_encode(&conversation, CHAT_AWAITS_ANSWER, ids, err);
    chat_close(&conversation);
    return ok;
}

TEST(built_in_formats_give_the_makers_ids) {
    cJSON *all = fixture_read("folders");
    const cJSON *recorded, *sample;
    cJSON_ArrayForEach(recorded, all) {
        chat_model model;
        chat_model_open(&model, folder_make(recorded->string, recorded->string));
        assert_int_equal(model.chat.section != NULL, json_member(recorded, "chats") != NULL);
        cJSON_ArrayForEach(sample, json_member(recorded, "chats")) {
            qerror err;
            token_list ids = {0};
            assert_ok(encode_sample(&model, sample, &ids, &err));
            assert_ids(ids, json_member(sample, "ids"), recorded->string, "a chat");
        }
        chat_model_close(&model);
    }
    cJSON_Delete(all);
}

TEST(base_models_get_their_format_only_on_request) {
    static const struct {
        const char *recorded, *folder, *generation_config;
        bool is_base;
    } models[] = {
        {"llama2", "llama-2-7b-chat", NULL, false},
        {"llama2", "chats/llama-2-7b", NULL, true},
        {"llama3", "Meta-Llama-3-8B-Instruct/original/", NULL, false},
        {"llama3", "Meta-Llama-3-8B/original", NULL, true},
        {"llama3", "models--meta-llama--Llama-3.2-1B-Instruct/snapshots/0123/original", NULL, false},
        {"baichuan", "Baichuan2-7B-Base", NULL, true},
        {"baichuan", "baichuan2-7b", NULL, false},
        {"baichuan", "Baichuan-7B", "'eos_token_id': 2", true},
        {"baichuan", "tuned-chat", "'eos_token_id': 2", false},
        {"baichuan", "database-helper", "'user_token_id': 195", false},
    };
    for (size_t i = 0; i < COUNT_OF(models); i++) {
        const char *folder = folder_make(models[i].folder, models[i].recorded);
        if (models[i].generation_config) folder_set(folder, "generation_config.json", models[i].generation_config);
        chat_model model;
        chat_model_open(&model, folder);
        assert_that(cJSON_IsTrue(json_member(model.chat.section, "on_request")) == models[i].is_base, "%s", folder);
        assert_contains(model.chat.note.data, models[i].is_base ? "taken for a base model" : "taken for a chat model");
        chat_model_close(&model);
    }
}

static void expect_prompt(const char *folder, const char *expected_json) {
    qerror err;
    chat_model model;
    chat_model_open(&model, folder);
    cJSON *sample = fixture_changes("'messages': [['user', '']]"), *expected = cJSON_Parse(expected_json);
    token_list ids = {0};
    if (expected) {
        assert_ok(encode_sample(&model, sample, &ids, &err));
        assert_ids(ids, expected, folder, "a chat");
    } else {
        assert_fails(encode_sample(&model, sample, &ids, &err), expected_json);
    }
    cJSON_Delete(sample);
    cJSON_Delete(expected);
    chat_model_close(&model);
}

TEST(baichuans_turn_tokens_come_from_its_settings) {
    folder_set(folder_make("turns", "baichuan"), "generation_config.json",
               "'user_token_id': 7, 'assistant_token_id': 8");
    expect_prompt("turns", "[7, 8]");
}

TEST(a_models_own_template_wins_and_gets_one_bos) {
    write_text(folder_path(folder_make("own", "llama2"), "chat_template.jinja"),
               "\ufeff{{ bos_token + eos_token }}\r\n");
    expect_prompt("own", "[1, 2]");
    folder_set("own", "tokenizer_config.json", "'bos_token': '</s>', 'eos_token': '<unk>'");
    expect_prompt("own", "[2, 0]");
}

TEST(a_template_that_cannot_be_used_is_an_error_and_no_fallback) {
    static const char *const templates[][2] = {
        {"'chat_template': '{% include x %}'", "include"},
        {"'chat_template': '{{ 1 | center }}'", "center"},
        {"'chat_template': [{'name': 'rag', 'template': ''}]", "none is called \"default\""},
        {"'chat_template': [{'name': 'rag', 'template': ''}, {'name': 'default', 'template': '<s>'}]", "[1]"},
        {"'chat_template': {'rag': '', 'default': '</s>'}", "[2]"},
    };
    for (size_t i = 0; i < COUNT_OF(templates); i++) {
        folder_set(folder_make("unusable", "aria"), "tokenizer_config.json", templates[i][0]);
        expect_prompt("unusable", templates[i][1]);
    }
    folder_set(folder_make("novel", "hunyuan"), "generation_config.json", "'sequence_template': 'novel'");
    expect_prompt("novel", "sequence_template must be");
}

static void expect_stops(const char *folder, const char *members) {
    qerror err;
    chat_model model;
    chat_model_open(&model, folder);
    cJSON *section = generation_import(&model.folder.settings, model.folder.tokenizer, model.chat.stops, &err);
    assert_ok(section);
    cJSON *expected = fixture_changes(members);
    const cJSON *member;
    cJSON_ArrayForEach(member, expected) {
        assert_that(cJSON_Compare(member, json_member(section, member->string), true), "%s: %s", folder,
                    cJSON_PrintUnformatted(section));
    }
    cJSON_Delete(expected);
    cJSON_Delete(section);
    chat_model_close(&model);
}

TEST(each_format_has_its_endings) {
    expect_stops(folder_make("stops/llama2", "llama2"), "'eos_tokens': [2], 'stop_strings': []");
    expect_stops(folder_make("stops/llama3", "llama3"), "'eos_tokens': [398, 406, 405], 'stop_strings': []");
    expect_stops(folder_make("stops/hunyuan", "hunyuan"), "'stop_strings': ['</answer>', '</recaption>', '<boi>']");
    folder_set(folder_make("stops/aria", "aria"), "config.json",
               "'model_type': 'aria', 'text_config': {'eos_token_id': [7, 8]}");
    expect_stops("stops/aria", "'eos_tokens': [7, 8, 2], 'stop_strings': ['<|im_end|>']");
}

TEST(the_marker_that_follows_an_answer_ends_one) {
    static const char *const endings[][2] = {
        {"<x>\n", "'eos_tokens': [2, 400], 'stop_strings': []"},
        {" <|plain|><x>", "'eos_tokens': [2], 'stop_strings': ['<|plain|>']"},
        {"\nUser: <x>", "'eos_tokens': [2], 'stop_strings': []"},
    };
    for (size_t i = 0; i < COUNT_OF(endings); i++) {
        char *template = must_format("{%% for m in messages %%}<s>{{ m.content }}%s{%% endfor %%}", endings[i][0]);
        write_text(folder_path(folder_make("marker", "qwen2"), "chat_template.jinja"), template);
        expect_stops("marker", endings[i][1]);
        free(template);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(built_in_formats_give_the_makers_ids),
        cmocka_unit_test(base_models_get_their_format_only_on_request),
        cmocka_unit_test(baichuans_turn_tokens_come_from_its_settings),
        cmocka_unit_test(a_models_own_template_wins_and_gets_one_bos),
        cmocka_unit_test(a_template_that_cannot_be_used_is_an_error_and_no_fallback),
        cmocka_unit_test(each_format_has_its_endings),
        cmocka_unit_test(the_marker_that_follows_an_answer_ends_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
