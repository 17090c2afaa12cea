"""PII masking in text, code, URLs and metadata."""

import json
import runpy
from pathlib import Path

import pytest
from cleaning_samples import ARTICLE

from smokyquartz import mask_text

# Made up, and in pieces so that scanners for leaked keys pass over this file.
TOKEN = "ghp_" + "a1B2c3D4e5" * 3 + "F6g7H8"
BODY = "MIIBOgIBAAJBAK" + "q7Zx" * 12
KEY = f"-----BEGIN RSA {'PRIVATE'} KEY-----\n{BODY}\n{BODY}\nAb==\n-----END RSA PRIVATE KEY-----"


@pytest.mark.parametrize(
    ("template", "pii", "mask"),
    [
        ("写信到{}，谢谢", "li.lei+a@mail.example.cn", "<EMAIL>"),
        ("Write to {}.", "13812345678@qq.com", "<EMAIL>"),
        ("请拨{}联系", "13812345678", "<PHONE>"),
        ("请拨{}联系", "１３８１２３４５６７８", "<PHONE>"),
        ("{0},{0} {0}", "13812345678", "<PHONE>"),
        ("Ring {} now", "+86 138 1234 5678", "<PHONE>"),
        ("Ring {}.", "+44 20 7946 0958", "<PHONE>"),
        ("Ring {}, please", "(212) 555-0142", "<PHONE>"),
        ("总机{}。", "010-12345678", "<PHONE>"),
        ("电话：{}", "12345678", "<PHONE>"),
        ("张三,25,{},北京", "13812345678", "<PHONE>"),
        ("1.{0}\n2.{0} 3.{0}", "13812345678", "<PHONE>"),
        ("联系电话 1.{}", "13812345678", "<PHONE>"),
        ("**请拨{}", "0592-12**34567", "<PHONE>"),
        ("请拨{}**", "138**12345678", "<PHONE>"),
        ("请找：12.{}", "13812345678", "<PHONE>"),
        ("either 2.{} or", "010-12345678", "<PHONE>"),
        ("Cards: 1.{}", "4111111111111111", "<CARD>"),
        ("请找 {} 万先生", "13812345678", "<PHONE>"),
        ("?q=%E8%AF%9D%20{}%20", "13812345678", "<PHONE>"),
        ("Ring {}x12", "212-555-0142", "<PHONE>"),
        ("Call me at {}", "212 555 0142", "<PHONE>"),
        ("电话：**{}**", "0579 - 89601168", "<PHONE>"),
        ("电话：{}", "0074999518661", "<PHONE>"),
        ("Ring {}", "(+33)892700376", "<PHONE>"),
        ("手機{}", "0912345678", "<PHONE>"),
        ("电话：{0}、{0}/{0}", "87654321", "<PHONE>"),
        ("报名：{}，", "139\u00a00000\u00a02468", "<PHONE>"),
        ("也可以打 {} 找他", "137–0000–1357", "<PHONE>"),
        ("Desk {}.", "(415)\u00a0555\u202f0172", "<PHONE>"),
        ("总机{}转8", "（０２１）６２３８－４４１０", "<PHONE>"),
        ("Ring {} 24 hours a day", "+1 415 555 0166", "<PHONE>"),
        ("他给了{}，", "13812345678", "<PHONE>"),
        ("王强 {}", "15241383936", "<PHONE>"),
        ("WV 26101 {}", "304-555-0177", "<PHONE>"),
        ("加我微信 {}，", "lin_xiao88", "<ACCOUNT>"),
        ("My WeChat ID is {}.", "bluewhale", "<ACCOUNT>"),
        ("請撥打服務專線{0}及{0}洽詢。", "037-482916", "<PHONE>"),
        ("电话：{0}与{0}以及{0}", "87654321", "<PHONE>"),
        ("免付費：{0}", "0800-417263", "<PHONE>"),
        ("客服QQ：{0}、{0}", "83920174", "<ACCOUNT>"),
        ("```sh\ngit config user.email {}\n```", "ann@lab.org", "<EMAIL>"),
        ("{}:hunter2 was in the dump", "ann@lab.org", "<EMAIL>"),
        ("```py\nphone = '{}'\n```", "13812345678", "<PHONE>"),
        ("```\nFailed password from {} port 22\n```", "93.184.216.34", "<IP>"),
        ("| 营收 | 电话 |\n|---|---|\n| 13928475610 | {} |", "83550127", "<PHONE>"),
        ("| 张三 | {0} |\n|---|---|\n| 李四 | {0} |", "13812345678", "<PHONE>"),
        ("Write to {}.", "josé@lab.org", "<EMAIL>"),
        ("Write to {}.", "ann [at] lab [dot] org", "<EMAIL>"),
        ("号码{}。", "110105 1949 1231 002X", "<ID_NUMBER>"),
        ("旧身份证号{}。", "110105491231002", "<ID_NUMBER>"),
        ("SSN {}", "078-05-1120", "<ID_NUMBER>"),
        ("I paid {} 123", "4111 1111 1111 1111", "<CARD>"),
        ("In 2024 {}", "4111 1111 1111 1111", "<CARD>"),
        ("1,{},12/25", "4111111111111111", "<CARD>"),
        ("密码：{}，", "abc123456", "<SECRET>"),
        ("'api_key'  => '{}'", "9f8a7b6c5d4e3f2a1b0c", "<SECRET>"),
        ("redis://:{}@db.example.com", "hunter2", "<SECRET>"),
        ("身份证{}。", "11010519491231002X", "<ID_NUMBER>"),
        ("Card {}.", "4111 1111 1111 1111", "<CARD>"),
        ("卡号{}，", "6212345678901232", "<CARD>"),
        ("Seen from {}.", "93.184.216.34", "<IP>"),
        ("Our DNS server is {}", "12.7.3.9", "<IP>"),
        ("at {} today", "2606:2800:220:1::1946", "<IP>"),
        ("use {} here", TOKEN, "<SECRET>"),
        ('api_key = "{}"', "9f8a7b6c5d4e3f2a1b0c", "<SECRET>"),
        ("postgres://ann:{}@db.example.com/x", "hunter2", "<SECRET>"),
        ("key:\n{}\nend", KEY, "<SECRET>"),
        ('"{}"', KEY.replace("\n", "\\n"), "<SECRET>"),
    ],
)
def test_personal_data_is_masked(template, pii, mask):
    assert mask_text(template.format(pii)) == template.format(mask)


@pytest.mark.parametrize(
    "text",
    [
        "2023-07-21 14:43:05, 2023年7月21日, 1998-2004, 20230721144305, 1689921785000",
        "$1,234,567.89, 13800000000元, ¥15000000000, +12.3456789012, 0.13812345678",
        "3.14159265358\n0.13812345678\nx = 2.13812345678\n1.4111111111111111",
        "138****5678 is hidden already, and 13**20 is a power",
        "version 21.3.4.5, v2.8.1.1, section 1.2.3.4, Chrome/120.0.6099.109, 3.11.2",
        "Firefox 52.0.1.3 is out",
        "123456 × 123456 = 15241383936。2的34次方是17179869184，订单号：13920481756",
        "The sum 9227465000 + 5702887123 is large, and so is f(49) + 5807526976",
        "13579246801 是质数吗？哈希 a3f13812345678bc，电话用户4738291户",
        "Sign in as your.name@gmail.com. ISNI: 0000 0001 2208 1006",
        "这款手机1999 2299 2599三档价格，坐标是 +39.9042 116.4074",
        "Set the DNS to 8.8.8.8, 223.5.5.5 or 2606:4700:4700::1111",
        "Use git clone git@github.com:a/b.git, ssh -p 22 pi@lab.org or scp a pi@lab.org:/tmp",
        "```c\nlong n[] = {13835058056};\n```",
        "We have $$ 13835058056 $$ in all",
        "| Year | Output |\n|---|---|\n| 2019 | 13928475610 |",
        "QQ2016 和微信Windows版，微信 access_token, WeChat payments, QQ 12345678 人在线",
        "ISBN 978-7-111-12345-6, 9787111123456, ISBN 0-306-40615-2",
        "192.168.1.1, 10.0.0.1, 127.0.0.1, 255.255.255.0, 300.1.2.3",
        "110105194912310021 and 4111 1111 1111 1112 fail their checksums",
        "2016 2017 2018 2019, https://example.com/status/4111111111111111",
        "13000000000 years, iPhone 128 256 512, 100-200-3000, 第21.3.4.5条, part 078-05-1120",
        "https://example.com/a/13812345678.html, orderId: 4111111111111111, 销售手机1200000部",
        "logo@2x.png, @someone, token = self.next_token, sk-learn-is-not-a-key-at-all",
        'if line == "-----BEGIN RSA PRIVATE KEY-----": start()',
    ],
)
def test_lookalikes_are_not_masked(text):
    assert mask_text(text) == text


def test_the_list_after_a_phone_number_is_masked_to_its_end():
    assert mask_text("电话：0571-88203316" + "/88203317" * 5) == "电话：<PHONE>" + "/<PHONE>" * 5
    assert mask_text("电话：" + "、".join(["88203317"] * 8)) == "电话：" + "、".join(
        ["<PHONE>"] * 8
    )


def test_a_long_run_of_numbers_is_masked_in_one_pass():
    assert mask_text("Tel: " + "5550142 " * 50_000) == "Tel: " + "<PHONE> " * 50_000


def test_code_loses_only_secrets_and_real_addresses(clean):
    stays = (
        "y = x@self.weight\nurl = 'git@github.com:a/b'\nu = 'ann@example.com'\nn = 13812345678\n"
    )
    stays += "host = '93.184.216.34'\n"
    result = clean(f"# ann@lab.org\n{stays}t = '{TOKEN}'", kind="code")
    assert result.text == f"# <EMAIL>\n{stays}t = '<SECRET>'"


def test_url_and_meta_are_masked_and_the_audit_has_them_as_they_were(clean):
    meta = {
        "by": {"mail": ["hi\nann@lab.org"]},
        "phone": 87654321,
        "n": 5,
        "m": 13812345678,
        "x": 0.5,
    }
    record = {
        "text": ARTICLE,
        "url": "https://a.example/?to=ann%40lab.org",
        "meta": json.dumps(meta),
    }
    result = clean(record)
    assert result.url == "https://a.example/?to=<EMAIL>"
    masked = {"by": {"mail": ["hi\n<EMAIL>"]}, "phone": "<PHONE>", "m": "<PHONE>"}
    assert json.loads(result.meta) == meta | masked
    assert (result.audit["url"], result.audit["meta"]) == (record["url"], record["meta"])


@pytest.mark.parametrize(
    ("key", "value", "mask"),
    [
        ("phone_number", "2125550142", "<PHONE>"),
        ("user-phone", 2125550142, "<PHONE>"),
        ("手机", "87654321", "<PHONE>"),
        ("password", "Summer2024", "<SECRET>"),
    ],
)
def test_a_key_of_meta_may_be_all_that_shows_personal_data(clean, key, value, mask):
    result = clean({"text": ARTICLE, "meta": json.dumps({key: value}, ensure_ascii=False)})
    assert json.loads(result.meta) == {key: mask}


def test_what_an_edit_joins_is_masked_too(clean):
    assert clean(f"{ARTICLE} Ring 1381234\u200b5678.").text.endswith("Ring <PHONE>.")


def test_masking_applies_under_a_preset_and_can_be_switched_off(clean):
    text = f"{ARTICLE} Write to ann@lab.org."
    assert clean(text, preset="gopher").edited_by == {"mask_email"}
    assert clean(text, mask=False).text == text


def test_the_benchmarks_cases_stay_right():
    script = Path(__file__).parents[3] / "benchmarks/masks.py"
    benchmark = runpy.run_path(str(script))
    files = sorted(benchmark["CASES"].glob("*.txt"))
    cases = [case for file in files for case in benchmark["read_cases"](file)]
    total = benchmark["score"](cases)[0]["all"]
    assert total["found"] >= 0.98 * total["values"] > 0
    assert total["right"] >= 0.97 * total["masks"]
